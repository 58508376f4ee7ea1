"""How a module fills a table as it is imported, as text.

From the source alone. The values that its names have now differ between ranks, and as a script runs on.
"""

import ast
import functools
from collections.abc import Iterator

from veritune.tuner.scope import references, sources


@functools.lru_cache(maxsize=256)
def filling(name: str, text: str) -> str:
    """The statements that put something in a table, and then those that define what they name."""
    statements = list(_on_import(sources.parse(text)))
    found = [statement for statement in statements if _fills(statement, name)]
    for statement in found:  # It grows.
        named = {chain[0] for chain in references.chains(statement)} - {name}
        found += [other for other in statements if named & _defined(other) and other not in found]
    parts = (part.body if isinstance(part, ast.FunctionDef) else part for part in found)
    return "".join(sources.normal_form(part, annotations=False) for part in parts)


def _on_import(node: ast.AST) -> Iterator[ast.stmt]:
    """A loop counts as one statement."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.If) and ["__name__"] in references.chains(child.test):
            continue
        if isinstance(child, ast.If | ast.Try | ast.ExceptHandler | ast.With):
            yield from _on_import(child)
        elif isinstance(child, ast.stmt):
            yield child


def _fills(statement: ast.stmt, name: str) -> bool:
    if isinstance(statement, sources.Definition | ast.ClassDef):
        return False
    is_added_to = isinstance(statement, ast.AugAssign) and name in _defined(statement)
    return is_added_to or [name] in references.changed_chains(statement, references.FILLERS)


def _defined(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.FunctionDef):
        return {statement.name}
    is_assignment = isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign)
    return references.assigned(statement) if is_assignment else set()
