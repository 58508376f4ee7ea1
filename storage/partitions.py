"""Where each record is filed, so that a lookup reads a handful of records however many there are."""

from collections.abc import Iterator

from veritune.storage import ranges
from veritune.storage.records import Entry, EntryIndex, Record, Revocation, Scope, StoredTrial, TrialIndex
from veritune.storage.stores.base import Row
from veritune.storage.values import Config, Shape, canonical, digest


def _hash(value: object) -> str:
    return digest(canonical(value))


def of_kernel(kind: str, kernel: str | None) -> str:
    """The prefix of all partitions of one kind for a kernel, or for every kernel."""
    return f"{kind}/" if kernel is None else f"{kind}/{_hash(kernel)}/"


def of_scope(kind: str, scope: Scope) -> str:
    return of_kernel(kind, scope.kernel) + scope.id


def of_entries(index: EntryIndex, shape: Shape) -> str | None:
    cell = ranges.cell(shape, index.grain)
    return None if cell is None else f"{of_scope('entry', index.scope)}/{_hash([index.grain, cell])}"


def of_revocations(scope: Scope, config: Config) -> str:
    return f"{of_scope('revocation', scope)}/{_hash(dict(config))}"


def of_trials(scope: Scope, shape: Shape) -> str:
    return f"{of_scope('trial', scope)}/{_hash(dict(shape))}"


def rows(record: Entry | Revocation | StoredTrial) -> Iterator[Row]:
    """A record in its partition, and the index record through which it is found."""

    def row(partition: str | None, record: Record) -> Row:
        assert partition is not None, "a bucket always has a cell at its own grain"
        return Row(partition, record.id, record.body)

    scope = record.scope
    if isinstance(record, Entry):
        index = EntryIndex(scope=scope, grain=ranges.grains(record.bucket))
        yield row(of_entries(index, ranges.lowest(record.bucket)), record)
        yield row(of_scope(index.kind, scope), index)
    elif isinstance(record, StoredTrial):
        yield row(of_trials(scope, record.shape), record)
        yield row(of_scope("trial-index", scope), TrialIndex(scope=scope, shape=record.shape))
    else:
        yield row(of_revocations(scope, record.config), record)
