"""Another tool's file has no history, so what it says now takes the place of what it said before."""

from collections import defaultdict
from collections.abc import Sequence

from veritune.storage import partitions
from veritune.storage.database import Database
from veritune.storage.errors import InputError
from veritune.storage.formats.imported import Imported
from veritune.storage.formats.moe_tables import is_row, subject
from veritune.storage.records import Entry, Fact, Replacement
from veritune.storage.sharing.standing import Standing
from veritune.storage.stores.memory import MemoryStore
from veritune.storage.values import canonical


def imported_records(files: Sequence[Imported], database: Database) -> MemoryStore:
    """The files' records. An entry that the database has from an earlier import stands for its equal."""
    by_scope, facts = defaultdict(list), list[Fact]()
    for file in files:
        by_scope[partitions.place(file.scope)].append(file)
        facts += file.trials
    for place, of_scope in by_scope.items():
        _refuse_rival_tables(of_scope)
        standing = Standing.of(database.store, place)
        replaced = {fact.entry for fact in standing.facts if isinstance(fact, Replacement)}
        subjects = {subject(entry) for file in of_scope for entry in file.entries}
        earlier = [e for e in standing.entries if e.id not in replaced and subject(e) in subjects]
        entries = {_content(entry): entry for file in of_scope for entry in file.entries}
        for entry in earlier:
            if (content := _content(entry)) in entries:
                entries[content] = entry
            else:
                facts.append(Replacement(scope=entry.scope, entry=entry.id))
        facts += entries.values()
    return MemoryStore("the files", partitions.rows(*facts))


def _content(entry: Entry) -> bytes:
    return canonical(entry.model_dump(mode="json", exclude={"origin": {"created"}}))


def _refuse_rival_tables(files: Sequence[Imported]) -> None:
    seen: dict[str, Imported] = {}
    for file in (file for file in files if is_row(file.entries[0])):
        first = seen.setdefault(subject(file.entries[0]), file)
        if first is not file and list(map(_content, first.entries)) != list(map(_content, file.entries)):
            raise InputError(f"{first.source} and {file.source} are two versions of one table. Import one.")
