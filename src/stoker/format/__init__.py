"""Stored formats and the arithmetic behind them: plans, chunks, frames, tokens, checksums, the erasure code.

Values in, values out: nothing here touches a disk, a socket or a clock it was not handed.
docs/formats.md describes the bytes.
"""
