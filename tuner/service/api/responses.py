"""JSON responses, and the response that each kind of error gets."""

import json
from collections.abc import Mapping
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from veritune.storage.errors import DatabaseError, InputError, NewerFormat
from veritune.storage.wording import redact_text

EXPECTED_ERRORS = (RequestValidationError, HTTPException, InputError, DatabaseError)
_encode = json.JSONEncoder(separators=(",", ":")).encode


class RefusedRequest(HTTPException):
    """A request that veritune refuses, with the status and the message that the client gets."""


def json_line(value: object) -> bytes:
    """Encodes as ASCII, because a record may hold half of a surrogate pair, which UTF-8 cannot encode."""
    return _encode(value).encode() + b"\n"


def json_response(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """Bytes are taken to be JSON already."""
    body = value if isinstance(value, bytes) else json_line(value)
    return Response(body, status, headers, "application/json")


def error_response(status: int, message: str, headers: Mapping[str, str] | None = None) -> Response:
    return json_response({"error": redact_text(message[:2000])}, status, headers)


async def handle_error(request: Request, error: Exception) -> Response:
    """Turns one of the `EXPECTED_ERRORS` into its response."""
    if isinstance(error, RequestValidationError):
        return error_response(400, _describe_invalid(error.errors()[0]))
    if isinstance(error, HTTPException):
        message = error.detail
        if error.status_code in (404, 405) and not isinstance(error, RefusedRequest):  # From the router.
            message = f"There is no route {request.method} {request.scope['path']}. /openapi.json lists them."
        return error_response(error.status_code, message, error.headers)
    if isinstance(error, InputError):
        return error_response(400, str(error))
    return error_response(503, str(error), None if isinstance(error, NewerFormat) else {"Retry-After": "1"})


def _describe_invalid(fault: Mapping[str, Any]) -> str:
    """Words one of pydantic's validation errors as a sentence."""
    source, *path = fault["loc"]
    if fault["type"] == "json_invalid":
        return f"The body is not valid JSON: {fault['ctx']['error']}, at character {path[0]}."
    where = f"{'.'.join(map(str, path))} in the {source}" if path else f"The {source}"
    return f"{where} is not valid: {fault['msg'].removeprefix('Value error, ').rstrip('.')}."
