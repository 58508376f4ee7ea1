"""A store behind `veritune serve`. docs/http.md describes the routes."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

from veritune.storage.errors import DatabaseError
from veritune.storage.stores.base import Key, Row, Tally
from veritune.storage.stores.http_client import Client, Refused
from veritune.storage.stores.local_copy import LocalCopy

_NAMES_BYTES = 6000  # Proxies refuse a URL of more than 8 kB.
_PART_BYTES = 4 << 20  # It packs to less than the 1 MB that nginx takes by default.
_ROWS_A_SECOND = 1000  # The server is silent while it writes. This many rows earn it another second.


def to_wire(row: Row) -> tuple[str, str, str]:
    """One character for each byte, so that even a damaged record arrives as it is stored."""
    return row.partition, row.id, row.body.decode("latin-1")


def from_wire(row: Sequence[str]) -> Row:
    partition, id, body = row
    return Row(str(partition), str(id), body.encode("latin-1"))


class HttpStore:
    def __init__(self, url: str, *, timeout: float) -> None:
        self.client, self._part_bytes = Client(url, timeout=timeout), _PART_BYTES

    @property
    def name(self) -> str:
        return self.client.address.name

    @property
    def server(self) -> str:
        """The same for every user of this database. A store that has one gets a local copy."""
        return self.client.address.server

    def add(self, rows: Sequence[Row]) -> int:
        are_misses = bool(rows) and all(row.partition.startswith("miss/") for row in rows)
        if are_misses and not self.client.address.token:  # No server would take them.
            raise DatabaseError(
                f"The database {self.name} cannot be written. It needs a token in VERITUNE_TOKEN."
            )
        added = self._write(rows, are_misses)
        if not are_misses:
            # Adding is idempotent, so a job that has begun can ride out a restart of the server.
            self.client.rides_out_restarts = True
            if (copy := LocalCopy(self.server)).is_usable():
                copy.learn(rows)
        return added

    def read(self, partitions: Sequence[str]) -> list[Row]:
        names, rows = list(dict.fromkeys(partitions)), list[Row]()
        for page in _cut(names, [len(name) + len("&partition=") for name in names], _NAMES_BYTES):
            with self.client.expecting():
                found = [
                    *map(from_wire, self.client.ask("GET", "/v1/store/rows", {"partition": page})["rows"])
                ]
                if not {row.partition for row in found} <= set(page):
                    raise ValueError
            rows += found
        return rows

    def scan(self, prefix: str = "") -> Iterator[Row]:
        with self.client.expecting():
            yield from map(from_wire, self._stream("scan", "rows", prefix))

    def first(self, start: str) -> str | None:
        with self.client.expecting():
            name = self.client.ask("GET", "/v1/store/first", {"start": start})["partition"]
            return None if name is None else str(name)

    def keys(self, prefix: str) -> Iterator[Key]:
        with self.client.expecting():
            yield from ((partition, id) for partition, id in self._stream("keys", "keys", prefix))

    def tallies(self, prefix: str, depth: int) -> dict[str, Tally]:
        query = {"prefix": prefix, "depth": depth}
        with self.client.expecting():
            found = self.client.ask("GET", "/v1/store/tallies", query, wait=self.client.timeout)
            return {group: Tally(int(each["rows"]), int(each["total"], 16)) for group, each in found.items()}

    def _stream(self, route: str, field: str, prefix: str) -> Iterator[Any]:
        page = {}
        for page in self.client.lines("GET", f"/v1/store/{route}", {"prefix": prefix}):
            if "error" in page:
                raise DatabaseError(f"The database {self.name} cannot be read. {page['error']}")
            yield from page[field]
        if page["more"]:  # What is missing might be a revocation.
            raise DatabaseError(f"The database {self.name} cannot be read: its answer was cut short.")

    def _write(self, rows: Sequence[Row], are_misses: bool) -> int:
        sizes, has_started_over = [len(row.partition) + len(row.body) for row in rows], False
        while True:
            parts = list(_cut(rows, sizes, self._part_bytes))
            try:
                if are_misses:  # Each is a count that holds by itself, so they need not land together.
                    return sum(self._post("/v1/misses", part, len(part)) for part in parts)
                return self._send(parts, len(rows))
            except Refused as refusal:
                if refusal.status == 413 and max(map(len, parts)) > 1:  # A proxy's limit may be lower.
                    self._part_bytes = min(self._part_bytes, sum(sizes)) // 2
                elif refusal.status == 410 and not has_started_over:  # A restart has lost the parts.
                    has_started_over = True
                else:
                    raise

    def _send(self, parts: list[Sequence[Row]], count: int) -> int:
        """The server keeps all parts but the last aside, and writes them with that one."""
        upload, client = os.urandom(16).hex(), self.client
        for number, part in enumerate(parts[:-1]):
            path = f"/v1/store/uploads/{upload}/{number}"
            with client.expecting():
                client.ask("PUT", path, body={"rows": [*map(to_wire, part)]}, wait=client.timeout)
        earlier = {"upload": upload, "parts": len(parts) - 1} if len(parts) > 1 else {}
        return self._post("/v1/store/rows", parts[-1], count, **earlier)

    def _post(self, path: str, rows: Sequence[Row], count: int, **fields: object) -> int:
        body, wait = {"rows": [*map(to_wire, rows)], **fields}, self.client.timeout + count / _ROWS_A_SECOND
        with self.client.expecting():
            return int(self.client.ask("POST", path, body=body, wait=wait)["added"])


def _cut(items: Sequence[Any], sizes: Sequence[int], most: int) -> Iterator[Sequence[Any]]:
    """At least one part, also of nothing."""
    start = total = 0
    for end, size in enumerate(sizes):
        if total + size > most and end > start:
            yield items[start:end]
            start, total = end, 0
        total += size
    yield items[start:]
