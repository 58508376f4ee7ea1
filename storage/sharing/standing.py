"""All that decides the winners of one scope."""

from collections.abc import Iterable
from dataclasses import dataclass

from veritune.storage import partitions, resolve
from veritune.storage.errors import DatabaseError, unreadable
from veritune.storage.records import FACTS, Entry, Fact, Replacement, Revocation
from veritune.storage.stores.base import Row, Store

DECIDING = ("entry", "revocation", "replacement")


@dataclass(frozen=True)
class Standing:
    facts: tuple[Fact, ...]

    @classmethod
    def of(cls, store: Store, place: str) -> "Standing":
        rows = [row for kind in DECIDING for row in store.scan(f"{kind}/{place}/")]
        try:
            return cls(()).after(rows)
        except DatabaseError as error:
            raise unreadable(store.name, error) from None

    def after(self, rows: Iterable[Row]) -> "Standing":
        added = (FACTS[partitions.kind_of(row.partition)].parse(row.id, row.body) for row in rows)
        return Standing((*self.facts, *added))

    @property
    def entries(self) -> list[Entry]:
        return [fact for fact in self.facts if isinstance(fact, Entry)]

    @property
    def newest(self) -> str:
        """When its last entry was made."""
        return max((entry.origin.created for entry in self.entries), default="")

    @property
    def revocations(self) -> list[Revocation]:
        return [fact for fact in self.facts if isinstance(fact, Revocation)]

    @property
    def live(self) -> list[Entry]:
        return resolve.live(self.entries, (f for f in self.facts if isinstance(f, Revocation | Replacement)))

    @property
    def winners(self) -> dict[tuple[str, str], Entry]:
        return resolve.winners(self.live)
