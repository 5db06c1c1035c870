"""Tables as people save them: files and frames to blocks of rows, and cells to values."""
