"""`stoker cache`: one for each training host, keeping pages of blocks in memory and on flash.

`blocks`, `eviction` and `holdings` decide what is kept, with no I/O. `files` and `journal` keep it, `peers` says
which host's cache does, `filler` fetches it, `service` answers requests, and `server` runs it all.
"""
