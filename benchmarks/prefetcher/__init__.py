"""The learned prefetcher on traces of real readers: recording them, the readers, and a cache to replay them against."""
