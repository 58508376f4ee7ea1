"""Making two databases hold the same records."""

import logging
from dataclasses import replace

from veritune.storage.selection import Selection
from veritune.storage.sharing.delivery import Counts, Delivery, contents
from veritune.storage.stores.base import Store
from veritune.storage.stores.json_file import JsonStore

log = logging.getLogger("veritune")


def sync(
    a: Store, b: Store, selection: Selection, trials: bool | None, dry_run: bool
) -> tuple[Counts, Counts]:
    """What `a` received, and what `b` did."""

    def delivery(source: Store, target: Store) -> Delivery:
        wanted = not isinstance(target, JsonStore) if trials is None else trials
        return Delivery(target).take(contents(source), replace(selection, trials=wanted))

    to_a, to_b = delivery(b, a), delivery(a, b)
    counts = to_a.counts(), to_b.counts()
    if counts == (Counts(), Counts()):
        log.warning("Neither %s nor %s has any entry%s.", a.name, b.name, selection)
    if not dry_run:
        to_a.prove_writable()
        to_b.prove_writable()
        to_a.write()
        to_b.write()
    return counts
