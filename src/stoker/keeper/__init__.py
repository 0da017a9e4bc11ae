"""Background work: scrub, repair, collection, compaction, expiry and backups, and the checks that report on them.

The keeper is a client with an administrator's key, and keeps no state. Each job is a function that makes one pass,
which `service` repeats and a command runs once. Any pass may be killed, or run beside another: all that it changes
goes through one compare-and-set in the catalog, after the new bytes are durable and have been read back.
"""
