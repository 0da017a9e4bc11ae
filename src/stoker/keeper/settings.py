"""How a keeper that runs in the background goes about its jobs."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    bytes_per_second: float | None  # read and written, by all its jobs together
    patience_seconds: float  # with a node that is down
    scrub_seconds: float  # between checks of one block; 0 for never
    grace_seconds: float
    backup_seconds: float  # 0 for never
    backups_kept: int
    backup_folder: str | None  # None for the one in the store's directory
