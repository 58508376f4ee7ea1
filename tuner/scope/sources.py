"""The syntax tree of a function, in a form that does not depend on the version of Python."""

import ast
import functools
import linecache
import sys
from collections.abc import Iterator, Mapping
from types import CodeType, ModuleType
from typing import Any

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
# Files as they were when a kernel was declared. On disk they may since have been edited.
Snapshot = Mapping[str, str]


class Files(dict[str, str]):
    """A snapshot that takes in each other file when it is first read."""


def read(filename: str, snapshot: Snapshot | None = None) -> str:
    """A file's text, or a notebook cell's. Empty where there is none, as under `python -c`."""
    if snapshot and filename in snapshot:
        return snapshot[filename]
    linecache.checkcache(filename)
    text = "".join(linecache.getlines(filename) or linecache.getlines(filename, _globals_of(filename)))
    return snapshot.setdefault(filename, text) if isinstance(snapshot, Files) else text


def _globals_of(filename: str) -> dict[str, Any] | None:
    """A module's loader has the source of a file that is not on disk, as in a zipped wheel."""
    if not filename.endswith(".py"):
        return None
    homes = (vars(module) for module in list(sys.modules.values()) if type(module) is ModuleType)
    return next((home for home in homes if home.get("__file__") == filename), None)


@functools.lru_cache(maxsize=256)
def parse(text: str) -> ast.Module:
    try:
        return ast.parse(text)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


@functools.lru_cache(maxsize=256)
def _definitions(text: str) -> dict[tuple[str, int], list[Definition]]:
    found: dict[tuple[str, int], list[Definition]] = {}
    for node in ast.walk(parse(text)):
        if isinstance(node, Definition):
            first = min(part.lineno for part in [node, *getattr(node, "decorator_list", ())])
            found.setdefault((getattr(node, "name", "<lambda>"), first), []).append(node)
    return found


def definition(code: CodeType, snapshot: Snapshot | None = None) -> Definition | None:
    nodes = _definitions(read(code.co_filename, snapshot)).get((code.co_name, code.co_firstlineno), [])
    if len(nodes) <= 1:
        return nodes[0] if nodes else None
    # Several lambdas on one line: take the innermost whose body holds the most of this code's instructions.
    starts = [(line, column) for line, _, column, _ in code.co_positions() if line and column is not None]

    def instructions_inside(node: Any) -> int:
        body = node.body
        return sum(
            (body.lineno, body.col_offset) <= at < (body.end_lineno, body.end_col_offset) for at in starts
        )

    return max(reversed(nodes), key=instructions_inside)


def top_level(node: ast.AST) -> Iterator[ast.AST]:
    """What runs at a module's top level, also under `if` and `try`."""
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, Definition | ast.ClassDef | ast.expr):
            yield from top_level(child)


def assignments(name: str, filename: str, snapshot: Snapshot | None = None) -> list[ast.expr]:
    """What the top level of a file assigns to a name."""
    return [
        statement.value
        for statement in top_level(parse(read(filename, snapshot)))
        if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value is not None
        for target in (statement.targets if isinstance(statement, ast.Assign) else [statement.target])
        if isinstance(target, ast.Name) and target.id == name
    ]


def is_empty(node: ast.expr) -> bool:
    """Whether this makes a container with nothing in it, as `{}` and `defaultdict(list)` do."""
    match node:
        case ast.Dict(keys=[]) | ast.List(elts=[]):
            return True
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name), args=args, keywords=[]):
            return name == "defaultdict" or (
                not args and name in ("dict", "list", "set", "OrderedDict", "Counter")
            )
    return False


@functools.lru_cache(maxsize=256)
def _classes(text: str) -> list[ast.ClassDef]:
    return [node for node in ast.walk(parse(text)) if isinstance(node, ast.ClassDef)]


def class_body(name: str, filename: str, snapshot: Snapshot | None, *kinds: type) -> list[ast.stmt]:
    """The statements of these kinds in the body of a file's class."""
    bodies = (node.body for node in _classes(read(filename, snapshot)) if node.name == name)
    return [part for body in bodies for part in body if isinstance(part, kinds)]


def returned_keys(code: CodeType) -> list[str] | None:
    """The keys of the dict that a function returns, if its source spells them out."""
    node = definition(code)
    if node is None:
        return None
    returned = [n.value for n in ast.walk(node) if isinstance(n, ast.Return)]
    match [node.body] if isinstance(node, ast.Lambda) else returned:
        case [ast.Dict(keys=keys)] if all(isinstance(key, ast.Constant) for key in keys):
            return [str(key.value) for key in keys if isinstance(key, ast.Constant)]
        case [ast.Call(func=ast.Name(id="dict"), args=[], keywords=keywords)] if all(k.arg for k in keywords):
            return [str(keyword.arg) for keyword in keywords]
    return None


def normal_form(node: object, *, annotations: bool) -> str:
    """A tree as text, less positions, docstrings, and the empty fields that new Pythons keep adding."""
    if isinstance(node, list):
        parts = (normal_form(part, annotations=annotations) for part in node if not _is_inert(part))
        return f"[{','.join(parts)}]"
    if not isinstance(node, ast.AST):
        return ascii(node)
    if isinstance(node, ast.JoinedStr):  # Some versions put empty strings between an f-string's parts.
        node = ast.JoinedStr([part for part in node.values if getattr(part, "value", None) != ""])
    ignored = {"ctx", "kind", "type_comment", "returns"} | (set() if annotations else {"annotation"})
    fields = (
        f"{name}={normal_form(value, annotations=annotations)}"
        for name, value in sorted(ast.iter_fields(node), key=lambda field: field[0])
        if name not in ignored and value is not None and value != []
    )
    return f"{type(node).__name__}({','.join(fields)})"


def _is_inert(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
