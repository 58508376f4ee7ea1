"""Which recorded misses a worker could tune. A miss's `address` is never looked at."""

import logging
from collections.abc import Mapping
from typing import Any

from veritune.storage import resolve
from veritune.storage.database import Database
from veritune.storage.errors import DatabaseError
from veritune.storage.misses import summed
from veritune.storage.records import Miss, Scope
from veritune.storage.selection import Selection
from veritune.storage.values import canonical, digest, key_of
from veritune.tuner.declare.buckets import rule_from_environment
from veritune.tuner.lookup.choice import applies
from veritune.tuner.lookup.kernel import Kernel
from veritune.tuner.lookup.scope import make_scope
from veritune.tuner.platform.devices import Device
from veritune.tuner.service.ordering import order_of_miss
from veritune.tuner.service.queue.models import Order

log = logging.getLogger("veritune")

_SHAPES_OF_A_BUCKET = 32


def missed_orders(
    database: Database, kernels: Mapping[str, Kernel], device: Device, options: Mapping[str, Any]
) -> list[dict[str, Order]]:
    """By bucket, since one shape's winner mostly serves the others."""
    buckets: dict[bytes, dict[str, Order]] = {}
    for missed in summed(database, Selection(device=device.name)):
        miss, kernel = missed.last, kernels.get(missed.last.scope.kernel)
        if kernel is None or missed.is_tuned or miss.call is None:
            continue
        here = make_scope(kernel.name, kernel.code.digest, device, {})
        if (miss.scope.device, miss.scope.arch, miss.scope.sm_count) != (
            here.device,
            here.arch,
            here.sm_count,
        ):
            continue
        # For the code and the compiler that are here, which need not be those that missed.
        scope = Scope.model_validate(miss.scope.model_dump() | {"code": here.code, "compiler": here.compiler})
        try:
            bucket = canonical(
                [scope.id, key_of(kernel.declaration.buckets.of(miss.shape, rule_from_environment()))]
            )
            orders = buckets.get(bucket, {})
            if len(orders) < _SHAPES_OF_A_BUCKET and not _is_served(database, kernel, scope, miss):
                id = digest(canonical(["miss", scope.id, miss.shape]))[:16]
                buckets[bucket] = orders | {id: order_of_miss(kernel, miss, options)}
        except DatabaseError:
            raise
        except Exception as error:  # A miss is anyone's data, and `where` may raise on it.
            log.debug("A miss of %s cannot be tuned: %s", kernel.name, error)
    return list(buckets.values())


def _is_served(database: Database, kernel: Kernel, scope: Scope, miss: Miss) -> bool:
    entries = filter(resolve.served, database.holding(scope, miss.shape, kernel.judge_id))
    return any(applies(kernel.declaration, entry.config, miss.shape) for entry in entries)
