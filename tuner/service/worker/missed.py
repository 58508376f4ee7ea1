"""Which recorded misses a worker could tune. A miss's `address` is never looked at."""

import logging
from collections.abc import Hashable, Mapping
from typing import Any

from veritune.storage.database import Database
from veritune.storage.errors import DatabaseError
from veritune.storage.misses import summed
from veritune.storage.selection import Selection
from veritune.storage.values import canonical, digest
from veritune.tuner.jobs import unserved
from veritune.tuner.lookup.kernel import Kernel
from veritune.tuner.scope.devices import Device
from veritune.tuner.service.orders import order_of_miss
from veritune.tuner.service.queue.models import Order

log = logging.getLogger("veritune")

_SHAPES_OF_A_BUCKET = 32


def missed_orders(
    database: Database, kernels: Mapping[str, Kernel], device: Device, options: Mapping[str, Any]
) -> list[dict[str, Order]]:
    """By bucket, since one shape's winner mostly serves the others."""
    buckets: dict[Hashable, dict[str, Order]] = {}
    for missed in summed(database, Selection(device=device.name)):
        miss, kernel = missed.last, kernels.get(missed.last.scope.kernel)
        if kernel is None or missed.is_tuned or miss.call is None or not unserved.is_from(miss, device):
            continue
        try:
            orders = buckets.get(bucket := unserved.bucket_key(kernel, miss), {})
            if len(orders) < _SHAPES_OF_A_BUCKET and not unserved.has_winner(database, kernel, miss, device):
                scope = unserved.scope_here(kernel, miss, device)
                id = digest(canonical(["miss", scope.id, miss.shape]))[:16]
                buckets[bucket] = orders | {id: order_of_miss(kernel, miss, options)}
        except DatabaseError:
            raise
        except Exception as error:  # A miss is anyone's data, and `where` may raise on it.
            log.debug("A miss of %s cannot be tuned: %s", kernel.name, error)
    return list(buckets.values())
