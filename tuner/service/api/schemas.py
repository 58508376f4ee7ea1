"""The bodies of requests and responses, how they are encoded, and the response that each error gets.

The schemas' names are published in the OpenAPI document, and generated clients name their types after them.
"""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ConfigDict, Field, create_model
from starlette.exceptions import HTTPException

from veritune.storage import records
from veritune.storage.errors import DatabaseError, InputError, NewerFormat
from veritune.storage.stores.base import Row
from veritune.storage.stores.http import from_wire
from veritune.storage.wording import redact_text

EXPECTED_ERRORS = (RequestValidationError, HTTPException, InputError, DatabaseError)
_encode = json.JSONEncoder(separators=(",", ":")).encode
WireRow = Annotated[
    tuple[str, str, str],
    Field(description="A partition, an id, and the record's stored bytes, with one character for each byte."),
]


class _Body(BaseModel):
    """A schema whose docstring is for readers of this file, and is left out of the OpenAPI document."""

    model_config = ConfigDict(json_schema_extra=lambda schema: schema.pop("description", None))


class Problem(_Body):
    """The body of every error."""

    error: str = Field(description="The cause, and the way out.")


class Health(_Body):
    """The response of /health."""

    status: Literal["ok", "unavailable"]
    database: Literal["up", "down"]
    error: str | None = Field(None, description="Why it is down. The cause is for those who may read.")


class _Headline(BaseModel):
    """The fields of a scope that the JSON of an entry or a miss repeats at its top."""

    kernel: str
    device: str
    dtype: str | None


# The JSON forms of `storage`'s own Entry, MissedShape and RowTally.
_ENTRY_FIELDS: dict[str, Any] = {
    name: (field.annotation, field) for name, field in records.Entry.model_fields.items()
} | {"backward": (list[str], Field([], description="The arguments whose gradients were checked."))}
Entry: Any = create_model(
    "Entry", __base__=_Headline, __doc__=records.Entry.__doc__, id=(str, ...), **_ENTRY_FIELDS
)
Best: Any = create_model(
    "Best",
    __base__=Entry,
    scopes=(int, Field(description="How many scopes have an entry for this shape. This is the newest.")),
)
Missed: Any = create_model(
    "Missed",
    __base__=_Headline,
    __doc__="The calls that found no entry for one scope and shape.",
    shape=(records.Values, ...),
    count=(int, ...),
    processes=(int, ...),
    last_seen=(str, ...),
    tuned=(bool, ...),
    address=(str | None, ...),
    scope=(records.Scope, ...),
    call=(dict[str, Any] | None, ...),
)
Tally: Any = create_model(
    "Tally",
    rows=(int, ...),
    total=(str, Field(description="The sum of their ids, in hex.")),
    checksum=(int, Field(description="The sum of the first 32 bits of each one's SHA-1.")),
)


class FiledRecord(_Body):
    """One record of an export."""

    id: records.Id
    partition: str
    record: dict[str, Any]


class DatabaseFile(BaseModel):
    """What `veritune export` writes."""

    format: Literal[1]
    kind: Literal["veritune-database"]
    records: list[FiledRecord]
    checksum: str


class Rows(_Body):
    """A store's rows, as they are read and written."""

    model_config = ConfigDict(extra="forbid")
    rows: list[WireRow] = Field(max_length=200_000)  # More valid rows would not fit in a body.

    def stored(self) -> list[Row]:
        try:
            return [from_wire(row) for row in self.rows]
        except UnicodeError:
            raise InputError("A record must be sent with one character for each of its bytes.") from None


class LastRows(Rows):
    """The rows that end a write, which may have had earlier parts."""

    upload: records.Id | None = Field(None, description="The upload whose parts are stored with these rows.")
    parts: int = Field(0, ge=0, description="How many parts it has.")


class Added(_Body):
    """The response to a write."""

    added: int = Field(description="How many rows were new.")


class Kept(_Body):
    """The response to one part of an upload."""

    part: int


class RowsPage(_Body):
    """One line of a streamed scan of rows."""

    rows: list[WireRow]
    more: bool


class KeysPage(_Body):
    """One line of a streamed scan of keys."""

    keys: list[tuple[str, str]]
    more: bool


class First(_Body):
    """The name of a partition, or None after the last one."""

    partition: str | None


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
