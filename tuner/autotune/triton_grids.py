"""Remembering what a grid function gave. Its calls to `triton.cdiv` can cost as much as the launch.

Only a function that is plainly arithmetic on integers is remembered. Any other is called every time.
"""

import dis
import functools
from collections.abc import Callable, Hashable, Sequence
from types import CodeType, FunctionType
from typing import Any

import triton

_REMEMBERED = 256
_HELPERS = ("cdiv", "next_power_of_2")
_PURE = (triton, min, max, *(getattr(triton, name) for name in _HELPERS))
_PLAIN_STEPS = (
    *("RESUME", "COPY", "SWAP", "NOP", "NOT_TAKEN", "PUSH_NULL", "PRECALL", "CALL", "RETURN_", "BUILD_TUPLE"),
    *("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_FAST", "STORE_FAST", "LOAD_DEREF", "LOAD_GLOBAL"),
    *("BINARY_", "UNARY_", "COMPARE_OP", "IS_OP", "TO_BOOL", "POP_JUMP_", "JUMP_FORWARD"),
)


@functools.lru_cache(maxsize=1024)
def _reads(code: CodeType) -> tuple[list[str], list[str]] | None:
    """The globals and the keys of `meta` that a grid function reads; None if it may do anything else."""
    if code.co_argcount != 1 or code.co_kwonlyargcount or code.co_cellvars:
        return None
    steps, meta, keys = list(dis.get_instructions(code)), code.co_varnames[0], []
    for number, step in enumerate(steps):
        is_helper = step.opname in ("LOAD_ATTR", "LOAD_METHOD") and step.argval in _HELPERS
        if not (is_helper or step.opname.startswith(_PLAIN_STEPS)):
            return None
        if "FAST" in step.opname and meta in (
            step.argval if isinstance(step.argval, tuple) else [step.argval]
        ):
            key, use = [*steps, step][number + 1 : number + 3]
            is_subscript = use.opname == "BINARY_SUBSCR" or use.argrepr == "[]"
            if not (step.argval == meta and key.opname == "LOAD_CONST" and is_subscript):
                return None
            keys.append(key.argval)
    return sorted({step.argval for step in steps if step.opname == "LOAD_GLOBAL"}), keys


def _is_plain(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return value is None or type(value) in (int, bool) or any(value is each for each in _PURE)


class Grids:
    """For launches of one binary. `names` are the kernel's parameters, with None for each tensor."""

    def __init__(self, names: Sequence[str | None]) -> None:
        self._names = list(names)
        self._last: tuple[CodeType | None, Any, dict[Hashable, Any]] = None, None, {}

    def of(self, grid: Any, row: Sequence[Any], meta: Callable[..., dict[str, Any]], *call: Any) -> Any:
        """`row` has each parameter's value. `meta(*call)` makes the grid's argument."""
        if type(grid) is not FunctionType:
            return grid(meta(*call))
        code, reads, known = self._last
        if grid.__code__ is not code:
            code, reads, known = self._last = grid.__code__, self._places(grid.__code__), {}
        if reads is None:
            return grid(meta(*call))
        try:
            values = []  # Loops are quicker than comprehensions at this length.
            for name in reads[0]:
                values.append(grid.__globals__.get(name))
            for place in reads[1]:
                values.append(row[place])
            for cell in grid.__closure__ or ():
                values.append(cell.cell_contents)
            return known[key := tuple(values)]
        except KeyError:
            pass
        except (TypeError, ValueError):  # It closes over a list, or a name that has no value yet.
            return grid(meta(*call))
        made = grid(meta(*call))
        builtins = [name for name in reads[0] if name not in grid.__globals__]
        if _is_plain(key) and _is_plain(made) and set(builtins) <= {"min", "max"}:
            if len(known) >= _REMEMBERED:
                known.clear()
            known[key] = made
        return made

    def _places(self, code: CodeType) -> tuple[list[str], list[int]] | None:
        reads = _reads(code)
        if reads is None or not all(key and key in self._names for key in reads[1]):
            return None
        return reads[0], [self._names.index(key) for key in reads[1]]
