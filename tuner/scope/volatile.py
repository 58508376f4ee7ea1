"""Constants that say which process this is, such as its rank or its start. All ranks must share one entry."""

import ast
import functools
import re

from veritune.tuner.scope import references, sources

_VARIABLES = re.compile(r"(\w+_)?RANK|SLURM_(PROC|LOCAL|NODE)ID")
_CALLS = {
    *("get_rank", "current_device", "getpid", "gethostname", "uuid4"),
    *("time", "time_ns", "monotonic", "perf_counter", "now"),
}


@functools.lru_cache(maxsize=256)
def names_in(text: str) -> frozenset[str]:
    """The names that a module's top level works out from such a thing, or from another of these names."""
    found: set[str] = set()
    for statement in sources.top_level(sources.parse(text)):
        is_assignment = isinstance(statement, ast.Assign | ast.AnnAssign)
        if is_assignment and any(_is_volatile(part, found) for part in ast.walk(statement)):
            found |= references.assigned(statement)
    return frozenset(found)


def _is_volatile(node: ast.AST, names: set[str]) -> bool:
    match node:
        case ast.Name(id=name, ctx=ast.Load()):
            return name in names
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name), args=[]):
            return name in _CALLS
        case (
            ast.Call(args=[ast.Constant(value=str(key)), *_])
            | ast.Subscript(slice=ast.Constant(value=str(key)))
        ):
            return bool(_VARIABLES.fullmatch(key)) and "env" in ast.unparse(node)
    return False
