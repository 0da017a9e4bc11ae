"""What `stoker checkpoint` does: look into, compare, verify, fork, export and import. Free of any framework."""

from collections.abc import Callable

Progress = Callable[[int], None]  # is told how many more bytes are done, from any thread


def unwatched(count: int) -> None:
    """The progress that nobody looks at."""
