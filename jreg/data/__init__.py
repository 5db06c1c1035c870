"""Data in and out: files, public sets, and the encoding that is saved with a run."""
