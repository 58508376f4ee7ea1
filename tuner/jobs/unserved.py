"""How a recorded miss stands here: what `tune`, `submit` and `worker` all ask under `--misses`."""

from collections.abc import Hashable

from veritune.storage import resolve
from veritune.storage.database import Database
from veritune.storage.records import Miss, Scope
from veritune.storage.values import key_of
from veritune.tuner.declare.buckets import rule_from_environment
from veritune.tuner.lookup.choice import applies
from veritune.tuner.lookup.kernel import Kernel
from veritune.tuner.scope.devices import Device


def is_from(miss: Miss, device: Device) -> bool:
    return miss.scope.hardware == device.hardware


def scope_here(kernel: Kernel, miss: Miss, device: Device) -> Scope:
    """With the code and the compiler that are here, which need not be those that missed."""
    here = {"code": kernel.code.digest, "compiler": kernel.code.compiler_version(device)}
    return Scope.model_validate(miss.scope.model_dump() | here)


def has_winner(database: Database, kernel: Kernel, miss: Miss, device: Device) -> bool:
    entries = database.holding(scope_here(kernel, miss, device), miss.shape, kernel.judge_id)
    return any(resolve.served(e) and applies(kernel.declaration, e.config, miss.shape) for e in entries)


def bucket_key(kernel: Kernel, miss: Miss) -> Hashable:
    """Equal for misses that one winner will mostly serve."""
    bucket = kernel.declaration.buckets.of(miss.shape, rule_from_environment())
    return kernel.name, miss.scope.hardware, key_of(miss.scope.arguments), key_of(bucket)
