"""Where a dataset's objects are, a bucket or a folder, and where its index is kept."""
