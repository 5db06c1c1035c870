"""What each column of a table is, and how it becomes a network's inputs or targets."""
