"""Prefetching for readers that announce nothing: a model that guesses without I/O, and the shell that acts on it."""
