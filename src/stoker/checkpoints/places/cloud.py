"""A run in S3, Azure Blob Storage or Google Cloud Storage."""
