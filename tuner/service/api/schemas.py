"""The bodies of requests and answers, from which the OpenAPI description is made."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, create_model

from veritune.storage import records
from veritune.storage.errors import InputError
from veritune.storage.stores.base import Row
from veritune.storage.stores.http import from_wire

WireRow = Annotated[
    tuple[str, str, str],
    Field(description="A partition, an id, and the record's stored bytes, with one character for each byte."),
]


class Problem(BaseModel):
    error: str = Field(description="The cause, and the way out.")


class Health(BaseModel):
    status: Literal["ok", "unavailable"]
    database: Literal["up", "down"]
    error: str | None = Field(None, description="Why it is down. The cause is for those who may read.")


class _Headline(BaseModel):
    kernel: str
    device: str
    dtype: str | None


_ENTRY_FIELDS: dict[str, Any] = {
    name: (field.annotation, field) for name, field in records.Entry.model_fields.items()
}
Entry: Any = create_model(
    "Entry", __base__=_Headline, __doc__=records.Entry.__doc__, id=(str, ...), **_ENTRY_FIELDS
)
Best: Any = create_model(
    "Best",
    __base__=Entry,
    scopes=(int, Field(description="How many scopes have an entry for this shape. This is the newest.")),
)


class Missed(_Headline):
    """The calls that found no entry for one scope and shape."""

    shape: records.Values
    count: int
    processes: int
    last_seen: str
    tuned: bool
    address: str | None
    scope: records.Scope
    call: dict[str, Any] | None


class FiledRecord(BaseModel):
    id: records.Id
    partition: str
    record: dict[str, Any]


class DatabaseFile(BaseModel):
    """What `veritune export` writes."""

    format: Literal[1]
    kind: Literal["veritune-database"]
    records: list[FiledRecord]
    checksum: str


class Rows(BaseModel):
    model_config = ConfigDict(extra="forbid")
    rows: list[WireRow] = Field(max_length=200_000)  # More than a body can hold of valid ones.

    def stored(self) -> list[Row]:
        try:
            return [from_wire(row) for row in self.rows]
        except UnicodeError:
            raise InputError("A record must be sent with one character for each of its bytes.") from None


class LastRows(Rows):
    upload: records.Id | None = Field(None, description="The upload whose parts are stored with these rows.")
    parts: int = Field(0, ge=0, description="How many parts it has.")


class Added(BaseModel):
    added: int = Field(description="How many rows were new.")


class Kept(BaseModel):
    part: int


class RowsPage(BaseModel):
    rows: list[WireRow]
    more: bool


class KeysPage(BaseModel):
    keys: list[tuple[str, str]]
    more: bool


class First(BaseModel):
    partition: str | None


class Tally(BaseModel):
    rows: int
    total: str = Field(description="The sum of their ids, in hex.")
