"""What `tables` returns."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from veritune.storage.values import Config, Shape

RowStatus = Literal["ok", "wrong", "failed", "unchecked"]


@dataclass(frozen=True)
class TableRow:
    """One batch size of a table.

    Attributes:
        tokens: The batch size, which is the row's key.
        covers: The lowest and highest batch size that it is to be checked for.
        status: "ok" if it passed on all of them. Otherwise `reason` says why not.
        before_us, after_us: The time of the engine's present choice, and of this row. For the experts it is
            that of both products, with the rows of both tables.
    """

    tokens: int
    covers: tuple[int, int]
    status: RowStatus
    config: Config | None = None
    before_us: float | None = None
    after_us: float | None = None
    reason: str | None = None


@dataclass(frozen=True)
class EngineTable:
    """A table of configs for vLLM or SGLang, which `tables` has planned, tuned or checked.

    Attributes:
        kind: "moe" for the matrix products of a mixture of experts, or "gemm" for a dense product.
        file: The file name under which the engine looks for the table.
        sizes: The layer's sizes on one GPU, such as `E`, `N`, `K` and `topk`.
        dtype: The dtype of the layer's activations.
        is_down: Whether it is for the experts' second product, the down projection.
        batch_sizes: The batch sizes that get a row.
        rows: The rows. Each has its batch size as `tokens`, the range of batch sizes that it `covers`, a
            `config`, a `status` with a `reason`, and the times `before_us` and `after_us`.
        path: The file that was written or checked, or None.
        usage: A sentence that says how to make the engine read the table.
        notes: Anything else that you should know about the table.
        passed: Whether every row is "ok".
    """

    kind: str
    file: str
    sizes: Shape
    dtype: str
    is_down: bool
    batch_sizes: list[int]
    rows: list[TableRow] = field(default_factory=list)
    path: Path | None = None
    usage: str | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return all(row.status == "ok" for row in self.rows)

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"path": self.path and str(self.path), "passed": self.passed}
