"""Reading Python source for the fingerprint: finding code, what it names, and its text in a normal form.

All of this works on syntax trees alone. It runs no code and imports no torch, so `veritune list` can use it.
"""

import ast
import functools
import linecache
import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from types import CodeType, ModuleType
from typing import Any

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
# The text of files, by name, as they were when a kernel was declared. They may have been edited since.
Snapshot = Mapping[str, str]

_FILLING_METHODS = {"append", "appendleft", "extend", "insert", "add", "update", "setdefault"}
MUTATING_METHODS = _FILLING_METHODS | {"pop", "popitem", "remove", "discard", "clear", "sort", "reverse"}
# Environment variables and functions whose values differ between the processes of one job.
RANK_VARIABLES = re.compile(
    r"(\w*(LOCAL|GLOBAL|GROUP|NODE|ROLE|WORLD|CROSS|WORKER|PROCESS|PARALLEL|HOROVOD|MPI|PMIX?)_|(\w+_)?[DTPEC]P_)?RANK"
    r"|SLURM_(PROC|LOCAL|NODE)ID"
)
# What a fingerprint takes for a rank. Conditions make up for the difference, such as LORA_RANK.
_RANK_LIKE = re.compile(r"(\w+_)?RANK|SLURM_(PROC|LOCAL|NODE)ID")
_PER_PROCESS_CALLS = {
    *("get_rank", "current_device", "getpid", "gethostname", "uuid4"),
    *("time", "time_ns", "monotonic", "perf_counter", "now"),
}


class GrowingSnapshot(dict[str, str]):
    """A snapshot to which `read` adds each file that it lacks, so that no file is read twice."""


def read(filename: str, snapshot: Snapshot | None = None) -> str:
    """A file's text, or a notebook cell's. Empty where there is none, as under `python -c`."""
    if snapshot and filename in snapshot:
        return snapshot[filename]
    linecache.checkcache(filename)
    text = "".join(linecache.getlines(filename) or linecache.getlines(filename, _globals_of(filename)))
    return snapshot.setdefault(filename, text) if isinstance(snapshot, GrowingSnapshot) else text


def _globals_of(filename: str) -> dict[str, Any] | None:
    """The globals of a file's module. Their loader has the source if it is not on disk, as in a zip file."""
    if not filename.endswith(".py"):
        return None
    namespaces = (vars(module) for module in list(sys.modules.values()) if type(module) is ModuleType)
    return next((namespace for namespace in namespaces if namespace.get("__file__") == filename), None)


@functools.lru_cache(maxsize=256)
def parse(text: str) -> ast.Module:
    """The tree of a file. It is empty if the file does not parse."""
    try:
        return ast.parse(text)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


@functools.lru_cache(maxsize=1024)
def nodes_in(node: ast.AST) -> tuple[ast.AST, ...]:
    """`ast.walk`, for the trees that each job on a kernel goes over again."""
    return tuple(ast.walk(node))


def normal_form(node: object, *, annotations: bool) -> str:
    """A tree as text, without positions, docstrings, or the empty fields that new Pythons keep adding.

    Stored fingerprints are digests of this text, so it must never change.
    """
    if isinstance(node, list):
        parts = (normal_form(part, annotations=annotations) for part in node if not _is_docstring(part))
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


@functools.lru_cache(maxsize=1024)
def function_form(node: Definition, decorators: int, *, annotations: bool) -> str:
    """The normal form of a function's parameters, its innermost `decorators` and its body."""
    arguments = [arg for arg in ast.walk(node.args) if isinstance(arg, ast.arg)]
    head = [[arg.arg, arg.annotation if annotations else None] for arg in arguments]
    applied = getattr(node, "decorator_list", [])[::-1][:decorators]
    return normal_form([head, applied, node.body], annotations=annotations)


def _is_docstring(node: object) -> bool:
    """Any other statement that is only a constant, such as `...`, counts as one too."""
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


# Functions and classes.


def definition(code: CodeType, snapshot: Snapshot | None = None) -> Definition | None:
    """The tree of a function, if its source can be found."""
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


@functools.lru_cache(maxsize=256)
def _definitions(text: str) -> dict[tuple[str, int], list[Definition]]:
    """A file's functions, by name and first line."""
    found: dict[tuple[str, int], list[Definition]] = {}
    for node in nodes_in(parse(text)):
        if isinstance(node, Definition):
            first = min(part.lineno for part in [node, *getattr(node, "decorator_list", ())])
            found.setdefault((getattr(node, "name", "<lambda>"), first), []).append(node)
    return found


def returned_keys(function: object) -> tuple[str, ...] | None:
    """The keys of the dict that a function returns, if its source spells them out."""
    code = getattr(function, "__code__", None)
    if code is None or (node := definition(code)) is None:
        return None
    returned = [n.value for n in ast.walk(node) if isinstance(n, ast.Return)]
    match [node.body] if isinstance(node, ast.Lambda) else returned:
        case [ast.Dict(keys=keys)] if all(isinstance(key, ast.Constant) for key in keys):
            return tuple(str(key.value) for key in keys if isinstance(key, ast.Constant))
        case [ast.Call(func=ast.Name(id="dict"), args=[], keywords=keywords)] if all(k.arg for k in keywords):
            return tuple(str(keyword.arg) for keyword in keywords)
    return None


def class_body(name: str, filename: str, snapshot: Snapshot | None, *kinds: type) -> list[ast.stmt]:
    """The statements of these kinds in the body of a file's class."""
    bodies = (node.body for node in _classes(read(filename, snapshot)) if node.name == name)
    return [part for body in bodies for part in body if isinstance(part, kinds)]


@functools.lru_cache(maxsize=256)
def _classes(text: str) -> list[ast.ClassDef]:
    return [node for node in nodes_in(parse(text)) if isinstance(node, ast.ClassDef)]


# The names that a piece of code uses.


def dotted_names(node: ast.AST) -> Iterator[list[str]]:
    """Each `a.b.c` in a piece of code, as `["a", "b", "c"]`, in the order written."""
    attributes: list[str] = []
    while isinstance(node, ast.Attribute):
        attributes.insert(0, node.attr)
        node = node.value
    if isinstance(node, ast.Name):
        yield [node.id, *attributes]
        return
    for field, value in ast.iter_fields(node):
        if field not in ("decorator_list", "annotation", "returns"):
            for child in value if isinstance(value, list) else [value]:
                if isinstance(child, ast.AST):
                    yield from dotted_names(child)


@functools.lru_cache(maxsize=1024)
def names_in(node: ast.AST) -> tuple[list[str], ...]:
    """All its `dotted_names`, worked out once."""
    return tuple(dotted_names(node))


def annotations_in(node: Definition) -> list[ast.expr]:
    """What `dotted_names` leaves out: all annotations, and the decorators of the functions inside."""
    inner = (
        each for part in ast.walk(node) if part is not node for each in getattr(part, "decorator_list", ())
    )
    return [*filter(None, (getattr(part, "annotation", None) for part in ast.walk(node))), *inner]


def mutated_names(node: ast.AST, methods: set[str] = MUTATING_METHODS) -> Iterator[list[str]]:
    """Each `a.b` whose contents are changed in place, as by `a.b[key] = 1` or `a.b.append(1)`."""
    for part in nodes_in(node):
        match part:
            case ast.Subscript(value=target, ctx=ast.Store() | ast.Del()):
                yield next(dotted_names(target), [""])
            case ast.Call(func=ast.Attribute(value=target, attr=method)) if method in methods:
                yield next(dotted_names(target), [""])


# How a module makes its variables.


def assignments(name: str, filename: str, snapshot: Snapshot | None = None) -> list[ast.expr]:
    """The expressions that the top level of a file assigns to a name."""
    return [
        statement.value
        for statement in _top_level(parse(read(filename, snapshot)))
        if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value is not None
        for target in (statement.targets if isinstance(statement, ast.Assign) else [statement.target])
        if isinstance(target, ast.Name) and target.id == name
    ]


def _top_level(node: ast.AST) -> Iterator[ast.AST]:
    """What runs at a module's top level, also under `if` and `try`."""
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, Definition | ast.ClassDef | ast.expr):
            yield from _top_level(child)


def is_empty_container(node: ast.expr) -> bool:
    """Whether this makes a container with nothing in it, as `{}` and `defaultdict(list)` do."""
    match node:
        case ast.Dict(keys=[]) | ast.List(elts=[]):
            return True
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name), args=args, keywords=[]):
            is_container = name in ("dict", "list", "set", "OrderedDict", "Counter")
            return name == "defaultdict" or (is_container and not args)
    return False


@functools.lru_cache(maxsize=256)
def per_process_names(text: str, ranks: re.Pattern[str] = _RANK_LIKE) -> frozenset[str]:
    """The variables that a module computes, directly or not, from its rank, its process id or the clock."""
    found: set[str] = set()
    for statement in _top_level(parse(text)):
        is_assignment = isinstance(statement, ast.Assign | ast.AnnAssign)
        if is_assignment and any(_is_per_process(part, found, ranks) for part in ast.walk(statement)):
            found |= _defined_names(statement)
    return frozenset(found)


@functools.lru_cache(maxsize=256)
def per_process_attributes(text: str) -> frozenset[str]:
    """The attributes that the classes of a module compute from the same, in their methods or their bodies."""
    names, found = per_process_names(text, RANK_VARIABLES), set[str]()
    for node in (node for kind in _classes(text) for node in ast.walk(kind)):
        if isinstance(node, ast.Assign | ast.AnnAssign):
            parts = list(ast.walk(node))
            if any(_is_per_process(part, names, RANK_VARIABLES) for part in parts):
                stored = (part for part in parts if isinstance(getattr(part, "ctx", None), ast.Store))
                found |= {getattr(part, "attr", None) or getattr(part, "id", "") for part in stored}
    return frozenset(found)


@functools.lru_cache(maxsize=256)
def rank_globals(text: str) -> frozenset[str]:
    """The globals that a module's functions set to the process's rank, and otherwise only to constants."""
    found, others = set[str](), set[str]()
    for function in (node for nodes in _definitions(text).values() for node in nodes):
        parts, ranks = list(ast.walk(function)), set[str]()
        declared = {name for part in parts if isinstance(part, ast.Global) for name in part.names}
        for name, value in (pair for part in parts if declared for pair in _bindings(part)):
            if _is_rank(value, ranks):
                ranks.add(name)
            elif not isinstance(value, ast.Constant):
                others |= declared & {name}
        found |= declared & ranks
    return frozenset(found - others)


def _bindings(node: ast.AST) -> Iterator[tuple[str, ast.expr]]:
    """The names that a statement assigns, each with its expression."""
    match node:
        case ast.Assign(targets=[ast.Tuple(elts=targets)], value=ast.Tuple(elts=values)):
            yield from ((t.id, v) for t, v in zip(targets, values, strict=False) if isinstance(t, ast.Name))
        case ast.Assign(value=value) | ast.AugAssign(value=value):
            yield from ((name, value) for name in _defined_names(node))


def _is_rank(node: ast.expr, names: Collection[str]) -> bool:
    """Whether an expression is the process's rank itself, and not something that is computed from it."""
    match node:
        case ast.Call(func=ast.Name(id="int"), args=[inner]) | ast.BoolOp(values=[inner, ast.Constant()]):
            return _is_rank(inner, names)
        case ast.IfExp(body=one, orelse=other):
            parts = [part for part in (one, other) if not isinstance(part, ast.Constant)]
            return bool(parts) and all(_is_rank(part, names) for part in parts)
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)) if name in _PER_PROCESS_CALLS:
            return name == "get_rank"
    return _is_per_process(node, names, RANK_VARIABLES)


def _is_per_process(node: ast.AST, names: Collection[str], ranks: re.Pattern[str]) -> bool:
    match node:
        case ast.Name(id=name, ctx=ast.Load()):
            return name in names
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name), args=[]):
            return name in _PER_PROCESS_CALLS
        case (
            ast.Call(args=[ast.Constant(value=str(key)), *_])
            | ast.Subscript(slice=ast.Constant(value=str(key)))
        ):
            return bool(ranks.fullmatch(key)) and "env" in ast.unparse(node)
    return False


@functools.lru_cache(maxsize=256)
def code_that_fills(name: str, text: str) -> str:
    """The normal form of the statements that fill a table on import, then of those that they depend on.

    It uses no values, because those may differ between ranks, and change as a script goes on.
    """
    return _with_dependencies(name, text, lambda statement: _fills(statement, name))


@functools.lru_cache(maxsize=256)
def code_that_makes(name: str, text: str) -> str:
    """The same, with the statements that assign the name. A `def` is none: its code is followed."""

    def makes(statement: ast.stmt) -> bool:
        is_assigned = not isinstance(statement, Definition) and name in _defined_names(statement)
        return is_assigned or _fills(statement, name)

    return _with_dependencies(name, text, makes)


def _with_dependencies(name: str, text: str, is_wanted: Callable[[ast.stmt], bool]) -> str:
    statements = list(_run_on_import(parse(text)))
    found = list(filter(is_wanted, statements))
    for statement in found:  # The list grows as it is walked.
        named = {dotted[0] for dotted in dotted_names(statement)} - {name}
        found += [other for other in statements if named & _defined_names(other) and other not in found]
    parts = (part.body if isinstance(part, ast.FunctionDef) else part for part in found)
    return "".join(normal_form(part, annotations=False) for part in parts)


def _run_on_import(node: ast.AST) -> Iterator[ast.stmt]:
    """The statements that an import runs, so not those under `if __name__`. A loop counts as one."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.If) and ["__name__"] in dotted_names(child.test):
            continue
        if isinstance(child, ast.If | ast.Try | ast.ExceptHandler | ast.With):
            yield from _run_on_import(child)
        elif isinstance(child, ast.stmt):
            yield child


def _fills(statement: ast.stmt, name: str) -> bool:
    if isinstance(statement, Definition | ast.ClassDef):
        return False
    is_added_to = isinstance(statement, ast.AugAssign) and name in _defined_names(statement)
    return is_added_to or [name] in mutated_names(statement, _FILLING_METHODS)


def _defined_names(statement: ast.AST) -> set[str]:
    if isinstance(statement, ast.FunctionDef):
        return {statement.name}
    parts = ast.walk(statement) if isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign) else ()
    return {part.id for part in parts if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store)}
