"""The routes that a fleet asks by the thousand. They read their own queries, quicker than FastAPI does."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote_plus

from fastapi import Request
from fastapi.routing import APIRoute


class Direct(APIRoute):
    """Hands the request to its function as it is. Its parameters are described in `openapi_extra`."""

    def get_route_handler(self) -> Any:
        return self.endpoint


def query_of(request: Request) -> Iterator[tuple[str, str]]:
    """As `parse_qsl` gives it, in less time."""
    for pair in filter(None, request.scope["query_string"].decode(errors="replace").split("&")):
        name, _, text = pair.partition("=")
        yield (unquote_plus(name), unquote_plus(text)) if "%" in pair or "+" in pair else (name, text)
