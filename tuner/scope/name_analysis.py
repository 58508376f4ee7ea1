"""What some functions read and write, by name, as their syntax trees show it.

A value is known by its handle: the variable, attribute or key under which code reaches it. In `c.tiles["m"]`,
"m" is a step from the handle `tiles`. Names need no flow analysis, so `get_settings().factor` and a helper's
`options.window` are found just as `settings.factor` is.
"""

import ast
import dis
import functools
import re
from collections import defaultdict
from collections.abc import Iterable
from types import CodeType

from veritune.tuner.scope import references, sources

ANY = "*"  # The step of a key that is computed, and of a value that is used whole.
ENVIRONMENT = "environ"  # The handle of os.environ.
COPY = "(copy)"  # The handle of every copy, so that a write to one is no write to its original.
CONSTRUCTORS = ("__new__", "__init__", "__post_init__")
_BY_KEY = {"get", "setdefault", "pop"}
_COPYING = {"copy", "deepcopy", "replace", "_replace", "model_copy", "dict", "list"}
_GETENV = {"getenv", "getenvb", "expandvars"}
_VIEWS = {"values", "items"}
_REFLECTION = {"vars", "asdict", "astuple", "getattr", "fields", "str", "repr"}
_TEMPLATING = {"format", "render"}  # A template may name any attribute of what it is given.
_FILLING = {"heappush", "heappop", "heappushpop", "heapreplace", "insort", "insort_left", "insort_right"}
_PROFILING = {"record_function", "range_push"}
_STREAMS = {"stdout", "stderr", "nvtx"}
_LOGGING = {"print", "debug", "info", "warn", "warning", "error", "exception", "critical", "log"}
_VARIABLE_NAME = re.compile(r"[A-Z][A-Z0-9_]+")
_EXPANDED = re.compile(r"\$\{?([A-Z][A-Z0-9_]+)")


class Reads:
    """The names that some functions use, apart from those that only go into a log or an error's message.

    Attributes:
        variables: The global and enclosing variables that are read.
        loaded: Those that are read other than by `+=` and the like.
        attributes: The attributes that are read, of any object.
        reflected: The handles of the objects of which any attribute may be read, as by `vars(o)`.
        optional: Those that may be absent, as with `getattr(o, "name", None)`.
        lazy: The handles that a getter tests for None, as it does before it makes a singleton.
        steps: The keys and attributes that are read, by handle.
        writes: Those that are assigned or filled, by handle.
        defaulted: The keys that `setdefault` gives a fixed value, by handle. Others may have set them first.
        defaults: Those values by key, where they are spelt out as strings.
        computed: The handles that are written under a key or an attribute whose name is computed.
        indexed: The handles that are read with brackets, which fills a defaultdict.
        copied: The handles of which a copy is made.
        strings: The strings in the code that a computed name may come from.
        aliases: For each local variable, parameter or function, the handles that it may stand for or return.
        words: The strings that could name an environment variable.
        operations: The attributes that are called, and "matmul" for `@`, outside JIT functions.
    """

    def __init__(self) -> None:
        self.variables, self.attributes, self.optional = set[str](), set[str](), set[str]()
        self.words, self.operations, self.reflected = set[str](), set[str](), set[str]()
        self.lazy, self.computed, self.indexed, self.copied, self.strings = (set[str]() for _ in range(5))
        self.loaded, self.defaults = set[str](), defaultdict[str, set[str]](set)
        self.steps, self.writes = defaultdict[str, set[str]](set), defaultdict[str, set[str]](set)
        self.defaulted, self.aliases = defaultdict[str, set[str]](set), defaultdict[str, set[str]](set)

    def add(self, other: "Reads") -> None:
        for name, theirs in vars(other).items():
            if isinstance(theirs, set):
                getattr(self, name).update(theirs)
            else:
                for handle, parts in theirs.items():
                    getattr(self, name)[handle] |= parts

    def steps_from(self, handles: Iterable[str]) -> set[str]:
        return {step for handle in handles for step in self.steps.get(handle, ())}

    def read_whole(self) -> set[str]:
        """`reflected`, with all that those may stand for or be copies of."""
        found = self.behind(self.reflected)
        return found | self.behind(self.copied) if COPY in found else found

    def written(self, writes: dict[str, set[str]] | None = None) -> dict[str, set[str]]:
        """`writes` or the like, with a write through an alias put down to all that it may stand for."""
        found = defaultdict[str, set[str]](set)
        for handle, steps in (self.writes if writes is None else writes).items():
            for each in self.behind([handle]):
                found[each] |= steps
        return found

    def behind(self, handles: Iterable[str]) -> set[str]:
        """These handles, and all that they may stand for."""
        reached = list(handles)
        for each in reached:  # The list grows as it is walked.
            reached += self.aliases.get(each, set()).difference(reached)
        return set(reached)

    def add_word(self, value: object) -> None:
        text = value.decode("latin-1") if isinstance(value, bytes) else value
        if isinstance(text, str):
            self.words.update([text] if _VARIABLE_NAME.fullmatch(text) else _EXPANDED.findall(text))


@functools.lru_cache(maxsize=4096)
def of_function(code: CodeType, node: sources.Definition | None, is_jit: bool) -> Reads:
    """What one function reads and writes. `node` is its tree, if it has source."""
    reads = _of_bytecode(code) if node is None else _Scanner(code, node).reads
    if is_jit:
        reads.operations.clear()
    return reads


def _of_bytecode(code: CodeType) -> Reads:
    """With no tree, every value counts as used whole, and one write makes state of all that is named."""
    reads, parts = Reads(), list(references.codes(code))
    steps = [step for part in parts for step in dis.get_instructions(part)]
    names = {name for part in parts for name in part.co_names} | set(code.co_freevars)
    stored = {step.argval for step in steps if step.opname == "STORE_ATTR"}
    if names & sources.MUTATING_METHODS or any(step.opname == "STORE_SUBSCR" for step in steps):
        stored.add(ANY)
    reads.variables, reads.attributes, reads.operations = names, names - stored, names | {"matmul"}
    for name in names:
        reads.steps[ENVIRONMENT if name in _GETENV else name].add(ANY)
        reads.writes[name] |= set() if name == ENVIRONMENT else stored
    for constant in (constant for part in parts for constant in part.co_consts):
        reads.add_word(constant)
    return reads


class _Scanner:
    """Fills `reads` from one function's tree."""

    def __init__(self, code: CodeType, node: sources.Definition) -> None:
        self.reads, self._name = Reads(), code.co_name
        self._outer = references.outer_names(code, "LOAD") | references.outer_names(code, "STORE")
        imports = (part for part in ast.walk(node) if isinstance(part, ast.alias))
        self._outer |= {part.asname or part.name.partition(".")[0] for part in imports}
        parameters = [arg.arg for arg in (*node.args.posonlyargs, *node.args.args)]
        # A method's `self` has its class's name as a handle, and so has every instance of that class.
        owner = code.co_qualname.rpartition(".")[0].rpartition(".")[2]
        is_method = owner.isidentifier() and parameters[:1] in (["self"], ["cls"])
        self._renamed = {parameters.pop(0): owner} if is_method else {}
        self._is_getter = not (parameters or node.args.kwonlyargs or node.args.vararg)
        called = owner if self._name in CONSTRUCTORS else self._name
        for number, name in enumerate([*parameters, *(arg.arg for arg in node.args.kwonlyargs)]):
            self.reads.aliases[self._local(name)] |= {f"{called}({number})", f"{called}({name})"}
        for part in node.body if isinstance(node.body, list) else [ast.Return(node.body)]:
            self._visit(part)
        if is_method and self._name in CONSTRUCTORS:
            self.reads.writes.pop(owner, None)  # It fills a new object, and changes none that exists.
            self.reads.computed.discard(owner)

    def _local(self, name: str) -> str:
        return f"{self._name}:{name}"

    def _handle(self, node: ast.AST) -> str:
        """Empty for a value that has no name. An element has the handle of its container."""
        if isinstance(node, ast.Name):
            return node.id if node.id in self._outer else self._renamed.get(node.id) or self._local(node.id)
        if link := _link(node):
            return self._handle(link[0]) if link[1] in (ANY, "__class__") else link[1]
        if isinstance(node, ast.Call) and _last_name(node.func) in ("type", "vars") and len(node.args) == 1:
            return self._handle(node.args[0])
        if isinstance(node, ast.Call):
            return COPY if _last_name(node.func) in _COPYING else f"{_last_name(node.func)}()"
        return ""

    def _visit(self, node: ast.AST, step: str = ANY) -> None:
        """`step` is what the surrounding expression takes from this one."""
        reads = self.reads
        if _only_reports(node):
            return
        if isinstance(node, ast.Constant):
            reads.add_word(node.value)
            reads.strings.add(_key(node))
        if isinstance(node, ast.Name | ast.Attribute | ast.Subscript | ast.Call):
            reads.steps[self._handle(node)].add(step)
        self._note(node)
        base, own = _link(node) or (None, ANY)
        if base is not None:
            is_stored = isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)
            method = _last_name(node.func) if isinstance(node, ast.Call) else ""
            if method == "setdefault" and self._has_fixed_default(node):
                reads.defaulted[self._handle(base)].add(own)
                reads.defaults[own].update(map(_key, getattr(node, "args", [])[1:]))
            elif is_stored or method in ("setdefault", "pop", "setattr"):
                reads.writes[self._handle(base)].add(own)
                reads.computed |= {self._handle(base)} if own == ANY else set()
            elif isinstance(node, ast.Subscript):
                reads.indexed.add(self._handle(base))
            elif isinstance(node, ast.Attribute) or method in ("getattr", "hasattr"):
                reads.attributes.add(own)
                reads.optional |= {own} if method else set()
            self._visit(base, own)
        for child in ast.iter_child_nodes(node):
            is_link = child is base or (base is not None and child is getattr(node, "func", None))
            if own != ANY and isinstance(child, ast.Constant) and child.value == own:
                reads.add_word(own)
            elif not is_link and not isinstance(child, ast.expr_context):
                self._visit(child)
        match node:
            case ast.Assign(targets=[ast.Name(id=name)], value=value) if self._handle(value) == COPY:
                self._renamed[name] = COPY  # After `o = copy(o)`, the name no longer stands for the original.
            case ast.Assign(targets=[ast.Name(id=name)], value=value) if self._renamed.get(name) == COPY:
                del self._renamed[name]
                self._alias(self._local(name), value)

    def _has_fixed_default(self, call: ast.AST) -> bool:
        """Whether `setdefault` is given what is the same on every call, as a setting's default is."""
        parts = (part for default in getattr(call, "args", [])[1:] for part in ast.walk(default))
        return not any(
            isinstance(part, ast.Call) or (isinstance(part, ast.Name) and part.id not in self._outer)
            for part in parts
        )

    def _note(self, node: ast.AST) -> None:
        reads = self.reads
        match node:
            case ast.Name(id=name, ctx=use) if name in self._outer:
                reads.variables.add(name)
                reads.loaded |= {name} if isinstance(use, ast.Load) else set()
            case ast.BinOp(op=ast.MatMult()) | ast.AugAssign(op=ast.MatMult()):
                reads.operations.add("matmul")
            case (
                ast.Attribute(value=owner, attr="__dict__" | "_asdict" | "model_dump" | "to_dict")
                | ast.FormattedValue(value=owner)
            ):
                reads.reflected.add(self._handle(owner))
            case ast.Match(subject=subject, cases=cases):
                if any(isinstance(part, ast.MatchClass) for each in cases for part in ast.walk(each.pattern)):
                    reads.reflected.add(self._handle(subject))
            case ast.Compare(left=tested, comparators=[ast.Constant(value=None)]) if self._is_getter:
                reads.lazy.add(self._handle(tested))
            case ast.UnaryOp(op=ast.Not(), operand=tested) if self._is_getter:
                reads.lazy.add(self._handle(tested))
            case ast.For(target=target, iter=ast.List(elts=parts)):
                self._bind(target, ast.Tuple(parts))
            case ast.Assign(targets=targets, value=value):
                for target in targets:
                    self._bind(target, value)
            case (
                ast.AnnAssign(target=target, value=ast.expr() as value)
                | ast.NamedExpr(target=target, value=value)
                | ast.For(target=target, iter=value)
                | ast.comprehension(target=target, iter=value)
            ):
                self._bind(target, value)
            case ast.AugAssign(target=ast.Attribute() | ast.Subscript() as target):
                reads.writes[self._handle(target)].add(ANY)  # `self.seen += [x]` fills a list in place.
            case ast.Return(value=ast.expr() as value):
                self._alias(f"{self._name}()", value)
                self._alias(self._name, value)  # It may be a property.
            case ast.Call():
                self._note_call(node)

    def _note_call(self, node: ast.Call) -> None:
        reads, called = self.reads, _last_name(node.func)
        for number, argument in enumerate(node.args):
            self._alias(f"{called}({number})", argument)
        for keyword in node.keywords:
            self._alias(f"{called}({keyword.arg})", keyword.value)
        if called in _REFLECTION and node.args and _link(node) is None:
            reads.reflected.add(self._handle(node.args[0]))
        if called in _TEMPLATING:
            reads.reflected.update(map(self._handle, [*node.args, *(each.value for each in node.keywords)]))
        if called in _FILLING and node.args:
            reads.writes[self._handle(node.args[0])].add(ANY)
        if called == "attrgetter":
            reads.attributes.update(name for each in node.args for name in _key(each).split("."))
        if called == "setattr" and node.args and _link(node) is None:
            reads.computed.add(self._handle(node.args[0]))
        if called in _COPYING:
            reads.copied.update(map(self._handle, [*node.args[:1], getattr(node.func, "value", node)]))
        if called in _GETENV:
            reads.steps[ENVIRONMENT].add(_key(node.args[0]) if node.args and called == "getenv" else ANY)
        if isinstance(node.func, ast.Attribute) and _last_name(node.func.value) != "math":
            reads.operations.add(called)
            if called in sources.MUTATING_METHODS and _link(node) is None:
                reads.writes[self._handle(node.func.value)] |= _keys_changed_by(node)

    def _bind(self, target: ast.expr, value: ast.expr) -> None:
        for part in target.elts if isinstance(target, ast.Tuple | ast.List) else [target]:
            if (handle := self._handle(part)) != COPY:
                self._alias(handle, value)

    def _alias(self, handle: str, value: ast.expr) -> None:
        match value:
            case ast.IfExp(body=one, orelse=other):
                self._alias(handle, ast.Tuple([one, other]))
            case ast.BoolOp(values=parts) | ast.Tuple(elts=parts):
                for part in parts:
                    self._alias(handle, part)
            case _ if handle and (source := self._handle(value)):
                self.reads.aliases[handle].add(source)


def _link(node: ast.AST) -> tuple[ast.expr, str] | None:
    """For an expression that takes a part of a value: that value, and the attribute or key."""
    match node:
        case ast.Attribute(value=base, attr=step):
            return base, ANY if step == "__dict__" else step
        case ast.Subscript(value=base, slice=key):
            return base, _key(key)
        case ast.Compare(
            left=ast.Constant(value=str(step)), ops=[ast.In() | ast.NotIn()], comparators=[base]
        ):
            return base, step
        case ast.Call(func=ast.Attribute(value=base, attr=method), args=[key, *_]) if method in _BY_KEY:
            return base, _key(key)
        case ast.Call(func=ast.Attribute(value=base, attr=method), args=[]) if method in _VIEWS:
            return base, ANY
        case ast.Call(func=ast.Name(id="getattr" | "hasattr" | "setattr"), args=[base, key, *_]):
            return None if _key(key) == ANY else (base, _key(key))
    return None


def _key(node: ast.expr) -> str:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ANY


def _keys_changed_by(call: ast.Call) -> set[str]:
    """The keys that a method such as `update` changes, with ANY for those that it does not spell out."""
    if _last_name(call.func) != "update":
        return {ANY}
    keys = [key for each in call.args for key in (each.keys if isinstance(each, ast.Dict) else [None])]
    return {_key(key) if key else ANY for key in keys} | {each.arg or ANY for each in call.keywords}


def _last_name(node: ast.expr) -> str:
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


def _only_reports(node: ast.AST) -> bool:
    """Whether some code does nothing but log or profile, so that what it reads cannot change a result."""
    match node:
        case ast.Expr(value=ast.Call() as call) if _only_reports(call):
            return True
        case ast.Call(func=ast.Name(id="open"), args=[_, ast.Constant(value="a" | "w")]):
            return True
        case ast.Call(func=function):
            owner = _last_name(function.value) if isinstance(function, ast.Attribute) else ""
            return owner in _STREAMS or _last_name(function) in _PROFILING
        case ast.Expr(value=ast.Call(func=function, keywords=keywords)):
            is_logging = _last_name(function).removesuffix("_once") in _LOGGING
            return is_logging and all(keyword.arg != "out" for keyword in keywords)  # Not torch.log.
        case ast.If(body=body, orelse=orelse):
            return all(not isinstance(part, ast.Raise) and _only_reports(part) for part in (*body, *orelse))
        case ast.Raise():
            return True
    return False
