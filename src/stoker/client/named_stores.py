"""Other stores, which the user's config file names so that `stoker+NAME://bucket/key` need hold no secret."""

import os
import re
import tomllib
from pathlib import Path

import msgspec

from stoker.client.urls import SCHEME, Url
from stoker.errors import InvalidInput, from_os_error

NAMED = "stoker+"


class NamedStore(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    location: str
    access_key: str | None = None
    secret_key: str | None = None

    def __repr__(self) -> str:
        return f"<NamedStore {self.location!r}>"


def parse_named(text: str) -> tuple[str, Url]:
    """The store's name, and the URL within it."""
    if not (match := re.fullmatch(r"stoker\+([\w.-]+)://(.*)", text, re.ASCII | re.DOTALL)):
        raise InvalidInput(f"{text!r:.200} names no store; write stoker+NAME://bucket/key")
    return match[1], Url.parse(SCHEME + match[2])


def config_path() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "stoker", "config.toml").expanduser()


def named_store(name: str) -> NamedStore:
    path = config_path()
    try:
        stores = tomllib.loads(path.read_text("utf-8-sig")).get("stores")
        if not (isinstance(stores, dict) and name in stores):
            raise FileNotFoundError
        store = msgspec.convert(stores[name], NamedStore)
    except FileNotFoundError:
        raise InvalidInput(
            f"no store is named {name!r} on this host; add [stores.{name}] to {path}, with its location and key"
        ) from None
    except OSError as error:
        raise from_os_error(error, f"read {path}") from error
    except (ValueError, msgspec.ValidationError) as error:
        raise InvalidInput(
            f"cannot read the store {name!r} from {path}: {error}; correct it, and save it as UTF-8"
        ) from None
    if not store.location.startswith(("tcp://", "/", "~")):
        raise InvalidInput(f"the location of {name!r} in {path} must be tcp://host:port or an absolute directory")
    if store.location.startswith("tcp://") and not (store.access_key and store.secret_key):
        # Or the key of this process's own store would be tried there.
        raise InvalidInput(f"the store {name!r} has no key; give it an access_key and a secret_key in {path}")
    return store
