"""Reading a request's body, within a limit that also holds for chunks and for gzip."""

import gzip
import io
import zlib

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive

from veritune.storage.formats.files import GZIP
from veritune.tuner.service.api.access import Headers

MAX_BYTES = 32 << 20


async def read(headers: Headers, receive: Receive) -> bytes:
    """Unpacked, whether a header says that it is gzip or it is plainly a .gz file."""
    encoding = headers.get(b"content-encoding", b"identity").lower()
    if encoding not in (b"identity", b"gzip"):
        raise HTTPException(415, "A body must be plain, or gzip.")
    _limit(int(headers.get(b"content-length", 0)))
    received, is_more = bytearray(), True
    while is_more:
        message = await receive()
        if message["type"] != "http.request":
            raise ClientDisconnect
        received += message.get("body", b"")
        _limit(len(received))
        is_more = message.get("more_body", False)
    body = bytes(received)
    if encoding == b"gzip" or body.startswith(GZIP):
        body = await run_in_threadpool(_unpacked, body)
    if body.startswith(GZIP):
        raise HTTPException(415, "The body is gzipped twice. Send it gzipped once.")
    return body


def _unpacked(body: bytes) -> bytes:
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(body)) as packed:
            body = packed.read(MAX_BYTES + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise HTTPException(400, f"The body is not gzip, or is damaged or cut short: {error}.") from None
    _limit(len(body))
    return body


def _limit(size: int) -> None:
    if size > MAX_BYTES:
        raise HTTPException(
            413,
            f"The body holds more than {MAX_BYTES >> 20} MB, counted unpacked, which is the limit. "
            "`veritune import FILE --db URL` sends a larger file in parts.",
        )
