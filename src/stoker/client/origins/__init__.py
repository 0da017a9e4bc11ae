"""Where a caching bucket's data really lives: S3, Azure, GCS, a directory or another store."""
