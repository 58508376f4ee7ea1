"""Finds conditions in an object and its class, and finds the methods that may run."""

import ast
import contextlib
import enum
import re
import sys
from types import FunctionType
from typing import Any

import torch

from veritune.tuner import compilers
from veritune.tuner.scope import name_analysis, references
from veritune.tuner.scope.conditions import CodeName, is_plain, is_scalar
from veritune.tuner.scope.probes import NOT_WRITTEN, KeptIn, Place
from veritune.tuner.scope.references import attribute_of, is_platform
from veritune.tuner.scope.walk import attributes, functions
from veritune.tuner.scope.walk.accesses import in_source
from veritune.tuner.scope.walk.walker import Walker

# The methods that run without the code naming them.
_IMPLIED = re.compile(
    r"forward|backward|setup_context"
    r"|__(call|getattr|getitem|missing|get|iter|next|len|contains|bool|int|float|index|enter|exit)__"
    r"|__r?(add|sub|mul|truediv|floordiv|mod|pow|matmul|and|x?or|[lr]shift)__|__(neg|abs|[lg][te])__"
)


def visit_object(walker: Walker, value: Any, kind: type, place: Place) -> None:
    """Notes the class of an object, or a class itself, and follows what the code reads of it."""
    if value is kind:
        functions.identify(walker, kind, place)
    else:
        walker.writer.guard_type(place, value)
        if place.kept is not KeptIn.CODE:
            named = place._replace(label=f"the class of {place.label}", kept=KeptIn.ENTRY)
            walker.note(named, CodeName(kind.__name__))
    if not (
        issubclass(kind, enum.Enum)
        or (kind.__module__.startswith("veritune.") and is_platform(kind.__module__))
    ):
        visit_members(walker, value, kind, place)
        if value is not kind:
            attributes.visit_attributes(walker, value, place)


def visit_members(walker: Walker, value: Any, kind: type, place: Place) -> None:
    """The methods that may run, and the attributes that an object takes from its class."""
    shadowed = set() if value is kind else set(attributes.attributes_of(value))
    constructors = name_analysis.CONSTRUCTORS if value is kind else ()
    for base in kind.__mro__:
        is_layer = base.__module__.startswith(functions.TORCH_LAYERS) and base is not torch.nn.Module
        if is_platform(base.__module__) and not is_layer:
            continue
        walker.modules.add(base.__module__)
        has_code = issubclass(kind, torch.nn.Module) or not walker.code.is_foreign(base.__module__)
        for name, member in list(vars(base).items()):
            function = references.function_of(member)
            if has_code and isinstance(member, property) and walker.accesses.is_written(value, name):
                setter = Place(f"{base.__name__}.{name}'s setter", None, frozenset([name]), KeptIn.ENTRY)
                walker.queue.append((member.fset, setter))
            if _is_method(function):
                is_run = (
                    in_source(name) in walker.reads.attributes
                    or name in constructors
                    or _IMPLIED.fullmatch(name)
                    or (name == "__setitem__" and walker.accesses.is_filled(value))
                )
                if has_code and is_run and not _is_generated(function):
                    kept = KeptIn.CODE if base in walker.code.classes else KeptIn.ENTRY
                    method = Place(f"{base.__name__}.{name}", None, frozenset([name]), kept)
                    if is_layer and isinstance(function, FunctionType):
                        functions.visit_function(walker, function, method)
                    else:
                        walker.queue.append((function, method))
            elif (
                name not in shadowed
                and walker.accesses.is_read(value, base, name)
                and not (_is_descriptor(member) or isinstance(value, enum.Enum))
            ):
                walker.visit(member, _class_attribute(walker, place, base, name))
            elif value is kind and name not in shadowed and name in walker.reads.lazy:
                functions.visit_singleton(walker, member, place.part(f".{name}", name, KeptIn.ENTRY))
            shadowed.add(name)


def _class_attribute(walker: Walker, owner: Place, kind: type, name: str) -> Place:
    """Its value is implied if the class is an argument's, or if its source spells that value out."""
    place = owner.part(f".{name}", name, KeptIn.ENTRY if owner.argument else KeptIn.SCOPE)
    written, value = _as_written(kind, name, walker.code.classes.get(kind, [])), vars(kind)[name]
    if is_scalar(value):
        return place._replace(written=written)
    is_same = written is not NOT_WRITTEN and is_plain(value) and is_plain(written) and written == value
    return place._replace(kept=KeptIn.ENTRY) if is_same else place


def _as_written(kind: type, name: str, statements: list[Any]) -> Any:
    """The value that the body of a class gives an attribute, if it takes no call to work that out."""
    for statement in statements[::-1]:
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        if statement.value and name in (getattr(target, "id", None) for target in targets):
            if any(isinstance(part, ast.Call | ast.Subscript) for part in ast.walk(statement.value)):
                break
            with contextlib.suppress(Exception):
                code = compile(ast.Expression(statement.value), "<attribute>", "eval")
                return eval(code, vars(sys.modules[kind.__module__]), dict(vars(kind)))
    return NOT_WRITTEN


def _is_method(member: object) -> bool:
    is_wrapper = attribute_of(member, "__wrapped__") is not None or compilers.recognise(member) is not None
    return isinstance(member, FunctionType) or is_wrapper


def _is_descriptor(member: object) -> bool:
    return hasattr(type(member), "__get__")


def _is_generated(method: object) -> bool:
    """Whether a method was made by `dataclass` or `namedtuple`."""
    code = attribute_of(method, "__code__")
    return code is not None and code.co_filename == "<string>" and method.__name__[:2] == "__"  # type: ignore[attr-defined]
