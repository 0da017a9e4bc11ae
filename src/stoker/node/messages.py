"""The requests that a node answers. Each names the node, since another may have taken over its address."""

from typing import Annotated

from msgspec import Meta

from stoker.format.ids import Id
from stoker.format.limits import MAX_MESSAGE_BYTES
from stoker.transport.service import Request

_Size = Annotated[int, Meta(ge=0, le=MAX_MESSAGE_BYTES)]


class WriteChunk(Request[None]):
    """Store the payload, a chunk's header and then its bytes. The reply means that it is durable."""

    node: Id


class ReadChunks(Request[dict[Id, str]]):
    """Send each (chunk, offset, length), in order. Offsets count from the start of the chunk's header.

    The reply names the chunks that are missing or damaged, and why; their ranges are sent as zeros.
    """

    node: Id
    ranges: list[tuple[Id, _Size, _Size]]
