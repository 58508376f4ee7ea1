"""Which arguments a Triton function may write, as far as its source shows.

A job finds that out by running it. A lookup must know it beforehand, to tell whether overlaps matter.
"""

import ast
from collections.abc import Iterator
from types import FunctionType

from veritune.tuner.scope import sources

_LOADS = {"load", "load_tensor_descriptor", "gather"}
# These return a pointer at most, and write through none.
_HARMLESS = {
    "make_block_ptr",
    "make_tensor_descriptor",
    "advance",
    "multiple_of",
    "max_contiguous",
    "where",
    "to",
}


def may_write(function: FunctionType) -> frozenset[str]:
    """The parameters from which a pointer may reach a store, an atomic, or any other function."""
    code = function.__code__
    parameters = frozenset(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
    if (node := sources.definition(code)) is None:
        return parameters
    reached: set[str] = set()
    assignments: list[tuple[set[str], set[str]]] = []
    for part in ast.walk(node):
        match part:
            case ast.Call(func=ast.Attribute(value=owner, attr=name), args=args) if name.startswith(
                ("store", "atomic_")
            ):
                pointers = [keyword.value for keyword in part.keywords if keyword.arg in ("pointer", "desc")]
                reached.update(*map(_pointers, [owner, *args[:1], *pointers]))
            case ast.Call() if _called(part) not in _LOADS | _HARMLESS:
                reached.update(_pointers(part))
            case (
                ast.Assign(value=value)
                | ast.AugAssign(value=value)
                | ast.AnnAssign(value=ast.expr() as value)
                | ast.For(iter=value)
            ):
                targets = getattr(part, "targets", None) or [part.target]  # type: ignore[union-attr]
                assignments.append(
                    ({name for each in targets for name in _pointers(each)}, {*_pointers(value)})
                )
    while more := {name for targets, used in assignments if targets & reached for name in used} - reached:
        reached |= more
    return parameters & reached


def _pointers(node: ast.AST) -> Iterator[str]:
    """The variables in an expression, except in what it loads, and in `x.dtype`."""
    if isinstance(node, ast.Name):
        yield node.id
    elif _called(node) not in _LOADS and getattr(node, "attr", None) not in ("dtype", "type"):
        for child in ast.iter_child_nodes(node):
            yield from _pointers(child)


def _called(node: ast.AST) -> str | None:
    """The last name of what is called, such as "load" for `tl.load(x)`."""
    return getattr(node.func, "attr", "") if isinstance(node, ast.Call) else None
