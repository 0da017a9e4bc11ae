"""What can be told from one sample's contents: whether it is empty, whether it decodes, and what equals it."""

import hashlib
import io
import json
import warnings
import wave
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from stoker.errors import missing_extra

_IMAGES = ("jpg", "jpeg", "png", "gif", "bmp", "webp", "tif", "tiff", "ppm", "pgm", "pbm")
_IMAGE_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "WEBP", "TIFF", "PPM")  # Pillow hands some others to other programs
_TOKEN_FIELDS = ("tokens", "input_ids")


def _image(data: bytes) -> None:
    try:
        from PIL import Image, UnidentifiedImageError
    except ModuleNotFoundError as error:
        raise missing_extra(error, "images") from error
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(io.BytesIO(data), formats=_IMAGE_FORMATS) as image:
            image.load()
    except UnidentifiedImageError:
        raise ValueError("it is no image") from None


def _sound(data: bytes) -> None:
    try:
        with wave.open(io.BytesIO(data)) as sound:
            frames = sound.getnframes()
            if len(sound.readframes(frames)) < frames * sound.getsampwidth() * sound.getnchannels() < 2**31 - 2**16:
                raise ValueError("it is cut short")  # a larger claim is how a stream says that it does not know
    except wave.Error as error:
        if "unknown" not in str(error):  # an encoding that Python lacks is no fault of the file
            raise


def _text(data: bytes) -> None:
    data.decode("utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8")


_DECODERS: dict[str, Callable[[bytes], object]] = {
    **dict.fromkeys(_IMAGES, _image),
    **dict.fromkeys(("txt", "text"), _text),
    "cls": lambda data: int(data.decode("utf-8-sig")),
    "json": json.loads,
    "npy": lambda data: np.load(io.BytesIO(data), allow_pickle=False),
    "wav": _sound,
}


def encoded_parts(fields: Mapping[str, Any], key: str | None) -> Iterator[tuple[str, bytes]]:
    """The files in a sample, with their suffixes. `key` is the name of a sample that is one whole file."""
    for name, value in fields.items():
        if isinstance(value, dict) and isinstance(value.get("bytes"), bytes):  # as Hugging Face stores media
            name, value = str(value.get("path") or name), value["bytes"]
        if isinstance(value, bytes):
            leaf = (key or name).rpartition("/")[2]
            yield "" if key and "." not in leaf else leaf.rpartition(".")[2].lower(), value


def can_decode(suffix: str) -> bool:
    return suffix in _DECODERS


def why_undecodable(suffix: str, data: bytes) -> str | None:
    try:
        _DECODERS[suffix](data)
    except ImportError:
        raise
    except Exception as error:  # decoders raise whatever they like
        return f"{suffix}: {error or type(error).__name__}"[:200]
    return None


def _is_blank(value: object) -> bool:
    if isinstance(value, str | bytes):
        return not value or value.isspace()
    return value is None or (isinstance(value, list | dict) and not value)


def is_empty(fields: Mapping[str, Any]) -> bool:
    """Every field is blank; or `text` is, and beside it are only names and numbers."""
    if "text" in fields and not any(isinstance(value, bytes | list | dict) and value for value in fields.values()):
        return _is_blank(fields["text"])
    return all(map(_is_blank, fields.values()))


def stray_token(fields: Mapping[str, Any], vocab_size: int | None) -> int | None:
    for name in _TOKEN_FIELDS:
        tokens = fields.get(name)
        if isinstance(tokens, np.ndarray):
            tokens = [int(tokens.min()), int(tokens.max())]
        for token in tokens if isinstance(tokens, list) else ():
            if isinstance(token, int) and (token < 0 or (vocab_size and token >= vocab_size)):
                return token
    return None


def has_tokens(fields: Mapping[str, Any]) -> bool:
    return any(name in fields for name in _TOKEN_FIELDS)


def fingerprint(fields: Mapping[str, Any]) -> bytes:
    """A lone field counts without its name, so that a file can equal a tar's member."""
    digest = hashlib.sha256()

    def add(value: object) -> None:
        if isinstance(value, dict):
            digest.update(b"{%d" % len(value))
            for name in sorted(value):
                add(name)
                add(value[name])
        elif isinstance(value, list) and any(isinstance(item, dict) for item in value):
            digest.update(b"[%d" % len(value))
            for item in value:
                add(item)
        else:
            raw = value.tobytes() if isinstance(value, np.ndarray) else value
            data = raw if isinstance(raw, bytes) else repr(raw).encode()
            digest.update(b"%c%d " % (b"rb"[data is raw], len(data)))
            digest.update(data)

    add(next(iter(fields.values())) if len(fields) == 1 else dict(fields))
    return digest.digest()[:16]
