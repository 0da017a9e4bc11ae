"""What DCP's `checkpoint_id` may be beside a writer or a reader, which has its run already."""

import os

from stoker.errors import InvalidInput


def is_run(checkpoint_id: str | os.PathLike[str]) -> bool:
    scheme, is_url, _ = os.fspath(checkpoint_id).partition("://")
    return scheme in ("stoker", "s3", "az", "gs") if is_url else bool(scheme)


def refuse_checkpoint_id(checkpoint_id: object) -> None:
    if checkpoint_id is not None:
        raise InvalidInput(
            f"checkpoint_id={checkpoint_id!r:.200} is not used, since Stoker's writer and reader are made with a run "
            "and a step; leave it out"
        )
