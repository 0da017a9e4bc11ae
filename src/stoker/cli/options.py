"""Kinds of argument that several commands take."""

import re

import click

from stoker.client.urls import SCHEME, Url
from stoker.errors import InvalidInput
from stoker.format.durations import parse_duration

_UNITS = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


def seconds(context: click.Context, option: click.Parameter, text: str | None) -> float | None:
    return None if text is None else parse_duration(text, option.opts[-1])


def _bytes(text: str) -> float:
    """Zero for what is no size."""
    match = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]+)?) ?((?:[kmg]i?)?)b?", text.strip().lower())
    return float(match[1]) * _UNITS[match[2]] if match else 0


def byte_count(context: click.Context, option: click.Parameter, text: str) -> int:
    if not (count := int(_bytes(text))):
        raise InvalidInput(f"{option.opts[-1]} must be a number of bytes, as in 5GB or 500MiB; not {text!r}")
    return count


def bytes_per_second(context: click.Context, option: click.Parameter, text: str) -> float | None:
    if text == "off":
        return None
    if (rate := _bytes(text.strip().lower().removesuffix("/s"))) < 1e5:
        raise InvalidInput(
            f"{option.opts[-1]} must be 'off', or bytes a second from 100KB up, as in 50MB; not {text!r}"
        )
    return rate


def url_of(text: str) -> Url:
    """Where only a bucket can be meant, its name will do."""
    return Url.parse(text if "://" in text else SCHEME + text)


def bucket_name(text: str) -> str:
    url = url_of(text)
    if url.key or url.snapshot:
        raise InvalidInput(f"{text} is more than a bucket; write {SCHEME}{url.bucket}")
    return url.bucket
