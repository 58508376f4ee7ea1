"""Which tables a model needs, and for which batch sizes the engine will pick each row."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from veritune.storage import settings
from veritune.storage.bucket import is_size
from veritune.storage.errors import InputError
from veritune.storage.formats.tables import TableName, nearest_ranges
from veritune.storage.values import Config
from veritune.storage.wording import shown
from veritune.tuner.engines.engine import Engine
from veritune.tuner.engines.layers import REALISTIC, Layer
from veritune.tuner.engines.results import EngineTable

# Those of the engines' own scripts.
BATCH_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 1536, 2048, 3072, 4096)
# The last row serves every larger batch. By default, neither engine puts more tokens than this in one.
_LARGEST_BATCH = 16_384
_MOST_TOKENS = 1 << 24


@dataclass(frozen=True)
class TablePlan:
    """A model's layers, for one engine and dtype. `device` and `max_batch_size` are as the user gave them."""

    engine: Engine
    layers: Sequence[Layer]
    dtype: str
    device: str | None
    max_batch_size: int | None = None

    def names(self, layer: Layer, model: str) -> list[TableName]:
        """A layer's tables on a model of GPU: the first product's, and the second's if it has its own."""
        has_down = self.engine.reads_down_table(layer, self.dtype, model)
        return [self.engine.table_name(layer, model, down=down) for down in (False, True)[: 1 + has_down]]

    def table(self, layer: Layer, name: TableName, batch_sizes: Iterable[int], **more: Any) -> EngineTable:
        if (file := name.file(self.engine.name)) is None:
            raise InputError(f"{self.engine.title} can have no table for a GPU named {shown(name.device)}.")
        is_down = bool(name.sizes.get("down"))
        return EngineTable(layer.kind, file, layer.sizes, self.dtype, is_down, list(batch_sizes), **more)

    def ranges(self, *tables: Iterable[int]) -> list[tuple[int, int]]:
        """The ranges of batch sizes, in order, within which each of these tables keeps to one row."""
        keys = [list(table) for table in tables]
        tops = {top for each in keys for _, top in nearest_ranges(each).values() if top}
        is_slow = self.device == "cpu" or settings.interpreting()
        last = max(map(max, keys))
        tops.add(max(last, self.max_batch_size or max(2 * last, 1 if is_slow else _LARGEST_BATCH)))
        return list(zip([1, *(top + 1 for top in sorted(tops))], sorted(tops), strict=False))

    def workload(self, layer: Layer, tokens: int, row: Config | None = None) -> dict[str, Any]:
        layer = replace(layer, M=tokens, routing=REALISTIC if layer.E else 0)
        return (layer if row is None else layer.starting_from(row)).sizes

    def model_of_gpu(self) -> str:
        """The device's name, as the engines spell it in a table's."""
        if self.device is not None and not is_local(self.device):
            return self.device
        if settings.interpreting():
            return "Triton interpreter"
        import torch

        index = int(self.device.partition(":")[2] or 0) if self.device else 0
        if self.device == "cpu" or index >= torch.cuda.device_count():
            lacking = f"{self.device} is not a GPU of this machine" if self.device else "torch sees no GPU"
            raise InputError(f'{lacking}. Only --dry-run can do without one, given --device "NVIDIA H200".')
        return torch.cuda.get_device_name(index)


def is_local(device: str) -> bool:
    """Whether it is torch's name for a device of this machine, and not a model's."""
    kind, _, index = device.partition(":")
    return kind in ("cpu", "cuda") and (index or "0").isdecimal()


def checked_batch_sizes(given: Iterable[int] | None, flag: str = "--batch-sizes") -> list[int]:
    sizes = list(BATCH_SIZES if given is None else given)
    if not sizes or not all(is_size(size) and 0 < size <= _MOST_TOKENS for size in sizes):
        raise InputError(f"{flag} takes positive whole numbers up to {_MOST_TOKENS}, not {sizes!r:.60}.")
    return sorted(set(sizes))
