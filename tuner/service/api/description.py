"""The OpenAPI description: FastAPI's, with what the gate does before a route is reached."""

from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi

import veritune
from veritune.tuner.service.api.bodies import MAX_BYTES

_LIMIT = f"{MAX_BYTES >> 20} MB ({MAX_BYTES} bytes)"
_ABOUT = (
    "Tuned kernel configs, and the queue that makes them. Writes need the token. Reads need a token, except "
    f"on loopback. A body may be gzipped, and may hold {_LIMIT}, counted unpacked."
)
_SCHEMES = {
    "token": {"type": "http", "scheme": "bearer", "description": "The token, or for reads the read token."},
    "browser": {
        "type": "http",
        "scheme": "basic",
        "description": "For reads: any user, and a token as password.",
    },
}
_ERRORS = {
    "400": "Bad input. Nothing was changed.",
    "401": "The token is missing or wrong.",
    "403": "This token, this server or this site may not do that.",
    "503": "The database is down.",
    "default": "Any other error.",
}
_BODY_ERRORS = {"413": f"The body holds more than {_LIMIT}.", "415": "The body is neither plain nor gzip."}
_PROBLEM = {"application/json": {"schema": {"$ref": "#/components/schemas/Problem"}}}


def describe(app: FastAPI, *, is_loopback: bool) -> dict[str, Any]:
    # A relative server, so that it also holds behind a proxy's prefix.
    found = get_openapi(
        title="veritune",
        version=veritune.__version__,
        description=_ABOUT,
        routes=app.routes,
        servers=[{"url": "."}],
    )
    found["components"]["securitySchemes"] = _SCHEMES
    for name in ("HTTPValidationError", "ValidationError"):
        found["components"]["schemas"].pop(name, None)
    reading: list[dict[str, list[str]]] = [{"token": []}, {"browser": []}, *([{}] if is_loopback else [])]
    for operations in found["paths"].values():
        for method, operation in operations.items():
            is_open = operation.setdefault("security", reading if method == "get" else reading[:1]) == []
            errors = {"default": _ERRORS["default"]} if is_open else _ERRORS
            operation["responses"].pop("422", None)
            for status, meaning in (errors | (_BODY_ERRORS if "requestBody" in operation else {})).items():
                operation["responses"].setdefault(status, {"description": meaning, "content": _PROBLEM})
    return found
