"""The client: `Store`, `Bucket` and all that stands between them and the catalog and nodes.

Handles (`store`, `bucket`, `view`, `upload`) are configuration, so they can be pickled and forked.
Sockets, locks and threads belong to one process (`process`, `session`, `access`), and are made on first use.
Reads go view > planner > object_reader > block_reader; writes go draft > packer > block_writer > commit.
"""
