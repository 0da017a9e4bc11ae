"""Where this host keeps files that save time and may be deleted at any moment: the folder that STOKER_CACHE names."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

from stoker.errors import AccessDenied, from_os_error


def host_folder(name: str) -> Path:
    """The folder for one kind of file, such as "indexes". It is made if it is missing."""
    chosen = os.environ.get("STOKER_CACHE")
    path = Path(os.path.expanduser(chosen or f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/stoker"), name)
    try:
        if chosen or path.is_absolute():  # a user with no home keeps the ~
            with suppress(*() if chosen else (OSError,)):
                path.mkdir(0o700, parents=True, exist_ok=True)
            if chosen or os.access(path, os.W_OK):
                return path
        path = Path(tempfile.gettempdir(), f"stoker-{name}-{os.getuid()}")
        path.mkdir(0o700, exist_ok=True)
        if path.lstat().st_uid != os.getuid():
            raise AccessDenied(f"{path} belongs to another user; set STOKER_CACHE to a folder for {name}")
    except OSError as error:
        raise from_os_error(error, f"keep {name} in {path} (STOKER_CACHE names another folder)") from error
    return path
