"""Answers as JSON, and errors as answers."""

import json
from collections.abc import Mapping
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from veritune.storage.errors import DatabaseError, InputError, NewerFormat
from veritune.storage.wording import redact_text

_encode = json.JSONEncoder(separators=(",", ":")).encode


def line(value: object) -> bytes:
    """ASCII, so that half of a surrogate pair in a record or a request cannot fail to be sent."""
    return _encode(value).encode() + b"\n"


def answer(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(value if isinstance(value, bytes) else line(value), status, headers, "application/json")


def problem(status: int, message: str, headers: Mapping[str, str] | None = None) -> Response:
    return answer({"error": redact_text(message[:2000])}, status, headers)


async def explain(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        return problem(400, _first_fault(error.errors()[0]))
    if isinstance(error, HTTPException):
        if error.detail in ("Not Found", "Method Not Allowed"):
            message = f"There is no route {request.method} {request.scope['path']}. /openapi.json lists them."
            return problem(error.status_code, message, error.headers)
        return problem(error.status_code, error.detail, error.headers)
    if isinstance(error, InputError):
        return problem(400, str(error))
    return problem(503, str(error), None if isinstance(error, NewerFormat) else {"Retry-After": "1"})


EXPLAINED = (RequestValidationError, HTTPException, InputError, DatabaseError)


def _first_fault(fault: Mapping[str, Any]) -> str:
    source, *path = fault["loc"]
    if fault["type"] == "json_invalid":
        return f"The body is not valid JSON: {fault['ctx']['error']}, at character {path[0]}."
    where = f"{'.'.join(map(str, path))} in the {source}" if path else f"The {source}"
    return f"{where} is not valid: {fault['msg'].removeprefix('Value error, ').rstrip('.')}."
