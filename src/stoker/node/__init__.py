"""A node keeps the chunks of one disk and serves ranges of them.

It knows nothing of objects or of the catalog. It trusts only tokens, and holds only the public key.
"""
