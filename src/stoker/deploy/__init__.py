"""Starting a store's roles as processes, and keeping them running."""
