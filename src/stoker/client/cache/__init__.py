"""The client's side of the hosts' caches: what they are asked, the line to this host's, and reading from them."""
