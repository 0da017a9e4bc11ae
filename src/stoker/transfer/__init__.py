"""Copying, moving and deleting many objects and files. Each kind of place is one class; `copy` joins any two."""
