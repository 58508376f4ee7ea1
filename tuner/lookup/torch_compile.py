"""A call under torch.compile. Dynamo traces `traced_call`, which has the lookup done at compile time.

Where it can, the whole call becomes one custom op, `veritune::launch`. Torch cannot see into that op, so it
learns the sizes of the results from the kernel's reference.
"""

import contextlib
import copy
import dataclasses
import functools
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from veritune.storage.errors import VerituneError
from veritune.storage.values import digest
from veritune.tuner.declare.call import Call
from veritune.tuner.declare.declaration import Function
from veritune.tuner.declare.errors import NotApplicable
from veritune.tuner.lookup.dispatch import Dispatcher
from veritune.tuner.lookup.gradients import UncheckedGradients
from veritune.tuner.scope.symbols import SYMBOLS, never_trace, pinned
from veritune.tuner.scope.tensors import needing_gradients

log = logging.getLogger("veritune")

_MOST_DECLINES = 1000
_SCHEMA = "launch(str name, Tensor[] tensors, SymInt[] ints, Scalar[] floats) -> Tensor[]"
_KINDS = (torch.Tensor, torch.SymInt, torch.SymFloat)
_CONSTANTS = (int, float, str, type(None), torch.dtype, torch.device)
_CHANNELS_LAST = (0, 2, 3, 1)
_ops: dict[str, "CustomOp"] = {}  # A graph can hold only the name.


def traced_call(
    kernel: Function, dispatcher: Dispatcher, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Puts a call in the graph: as one custom op, or as the kernel's own code with a constant config.

    `_decide` reads this function's variables by name, and leaves the op or the config in `answer`.
    """
    from torch._dynamo.comptime import comptime

    for declined in range(_MOST_DECLINES):  # noqa: B007 (`_decide` reads it)
        answer: list[Any] = []
        comptime(_decide)
        if not answer:  # The graph broke inside the kernel, and this is not being traced after all.
            return _untraced(kernel, args, kwargs)
        if len(answer) > 1:
            return _emit_op(*answer)
        if dispatcher.graphs.generation:  # Reading it guards the graph on it.
            try:
                result = dispatcher.function(*args, **kwargs, config=answer[0])
            except NotApplicable:
                continue
            comptime(_report_gradients)
            return result
    raise NotApplicable("Every config that was tried declined.")


@never_trace
def _untraced(kernel: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return kernel(*args, **kwargs)


def _decide(context: Any) -> None:
    """Runs as plain Python while Dynamo traces `traced_call`."""
    frame = _TracedFrame(context)
    dispatcher, declined = frame.value("dispatcher"), frame.value("declined")
    declaration, call = dispatcher.declaration, Call(*frame.value("args"), **frame.value("kwargs"))
    arguments = declaration.signature.bind(call)
    frame.guard_identity("dispatcher")
    # Inductor would compile the kernel anew. As one op it stays the binary that was checked and timed,
    # is looked up on each call, and may have a launcher that cannot be traced.
    writes = declaration.outputs or declaration.mutates or declaration.scratch
    can_be_op = dispatcher.code.builds_binaries and declaration.reference is not None and not writes
    if can_be_op and (registered := _register_op(dispatcher, frame.value("kernel"), call)):
        op, operands = registered
        frame.append("answer", op.name, op.nesting, frame.as_variables(operands))
        return
    plan = dispatcher.traced_plan(arguments, declined)
    dispatcher.report_miss(plan, arguments, is_counted=not declined)
    frame.append("answer", dict(plan.config))


def _report_gradients(context: Any) -> None:
    """Runs as plain Python once Dynamo has traced the kernel's own code."""
    frame = _TracedFrame(context)
    try:
        dispatcher, args, kwargs, result = map(frame.value, ("dispatcher", "args", "kwargs", "result"))
    except Exception:  # The kernel made an object that only Dynamo can read. That must not stop the trace.
        return
    if needing_gradients(arguments := dispatcher.declaration.signature.bind(Call(*args, **kwargs))):
        plan = dispatcher.traced_plan(arguments, frame.value("declined"))
        unchecked = UncheckedGradients(plan.choice.entry, arguments, plan.query.gradients)
        dispatcher.report_gradients(plan, unchecked, result)


class _TracedFrame:
    """Reads and writes the variables of the function that Dynamo is tracing.

    `context` is what `torch._dynamo.comptime` gives to the function that it calls.
    """

    def __init__(self, context: Any) -> None:
        self._tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
        self._variables: dict[int, Any] = {}

    def value(self, name: str) -> Any:
        """A local variable, with fake tensors and symbols for what the graph computes."""
        return self._value(self._tracer.symbolic_locals[name])

    def as_variables(self, values: Iterable[Any]) -> Any:
        """Turns tensors and symbols that `value` returned back into a tuple of Dynamo's, for `append`."""
        from torch._dynamo.variables import TupleVariable

        return TupleVariable([self._variables[id(value)] for value in values])

    def append(self, name: str, *values: Any) -> None:
        """Appends to a local variable that is a list."""
        from torch._dynamo.variables import VariableTracker

        for value in values:
            is_built = isinstance(value, VariableTracker)
            variable = value if is_built else VariableTracker.build(self._tracer, value)
            self._tracer.symbolic_locals[name].call_method(self._tracer, "append", [variable], {})

    def guard_identity(self, name: str) -> None:
        """Keeps the graph to calls in which a local variable is this very object."""
        from torch._dynamo.guards import GuardBuilder, install_guard

        install_guard(self._tracer.symbolic_locals[name].realize().source.make_guard(GuardBuilder.ID_MATCH))

    def _value(self, variable: Any) -> Any:
        from torch._dynamo import variables

        variable = variable.realize()
        if isinstance(variable, variables.TensorVariable | variables.tensor.SymNodeVariable):
            value = variable.as_proxy().node.meta["example_value"]
            self._variables[id(value)] = variable
            return value
        if isinstance(variable, variables.ConstDictVariable):
            return {self._value(key.vt): self._value(part) for key, part in variable.items.items()}
        if issubclass(kind := variable.python_type(), tuple | list):
            parts = [self._value(part) for part in variable.unpack_var_sequence(self._tracer)]
            return getattr(kind, "_make", kind)(parts)
        if isinstance(variable, variables.UserDefinedObjectVariable):
            return self._object(variable)
        return variable.as_python_constant() if variable.is_python_constant() else variable.get_function()

    def _object(self, variable: Any) -> Any:
        """A copy of an object whose tensors are read through Dynamo, so that it guards them."""
        value = variable.value
        if dataclasses.is_dataclass(value):
            names = [field.name for field in dataclasses.fields(value)]
        else:
            attributes = getattr(value, "__dict__", {})
            names = [name for name, part in attributes.items() if isinstance(part, torch.Tensor)]
        traced = copy.copy(value) if names else value
        for name in names:
            object.__setattr__(traced, name, self._value(self._attribute(variable, name)))
        return traced

    def _attribute(self, variable: Any, name: str) -> Any:
        """Traces a call of `getattr`, because Dynamo's own method for this differs between releases."""
        from torch._dynamo.variables import VariableTracker

        build = functools.partial(VariableTracker.build, self._tracer)
        return build(getattr).call_function(self._tracer, [variable, build(name)], {})


@dataclasses.dataclass
class CustomOp:
    """One way of calling one kernel.

    Attributes:
        leaves: The flattened arguments, with one of `_KINDS` in place of each that the graph supplies.
        structure: How to unflatten them.
        nesting: How the results are nested: None for a tensor, else (class, is a namedtuple, parts).
        layouts: Each result's dtype, and its axes from the outermost in memory.
    """

    run: Function
    reference: Function
    leaves: list[Any]
    structure: Any
    device: str
    autocast: torch.dtype | None
    name: str = ""
    nesting: Any = None
    layouts: list[tuple[torch.dtype, tuple[int, ...]]] = dataclasses.field(default_factory=list)

    def apply(self, function: Function, *operands: Sequence[Any]) -> Any:
        """Calls `run` or `reference` on the graph's operands, under the autocast that was traced."""
        supplied: dict[type, Iterator[Any]] = dict(zip(_KINDS, map(iter, operands), strict=True))
        leaves = [next(supplied[leaf]) if isinstance(leaf, type) else leaf for leaf in self.leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self.structure)
        if _autocast(self.device) == self.autocast:
            return function(*args, **kwargs)
        with torch.autocast(self.device, self.autocast, enabled=self.autocast is not None):
            return function(*args, **kwargs)


def _register_op(dispatcher: Dispatcher, run: Function, call: Call) -> tuple[CustomOp, list[Any]] | None:
    """Makes an op of a traced call, and returns it with the operands that the graph must pass.

    None if the call needs gradients, takes or returns other objects, or its reference cannot be traced.
    """
    declaration = dispatcher.declaration

    def reference(*args: Any, **kwargs: Any) -> Any:
        assert declaration.reference is not None
        given = declaration.signature.bind(Call(*args, **kwargs))
        return declaration.signature.prepare(declaration.reference, given)()

    identity = declaration.name, dispatcher.code.digest, dispatcher.judge.digest
    leaves, structure = pytree.tree_flatten((call.args, call.kwargs))
    leaves = [leaf if isinstance(leaf, _KINDS) else pinned(leaf) for leaf in leaves]
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    if not tensors or not all(isinstance(leaf, (*_KINDS, *_CONSTANTS)) for leaf in leaves):
        return None
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return None
    template = [next((kind for kind in _KINDS if isinstance(leaf, kind)), leaf) for leaf in leaves]
    device = tensors[0].device.type
    op = CustomOp(run, reference, template, structure, device, _autocast(device))
    try:
        with tensors[0].fake_mode:  # type: ignore[attr-defined]
            results = reference(*call.args, **call.kwargs)
        op.nesting = _nesting(results)
        op.layouts = [(result.dtype, _order(result)) for result in _flat(results)]
    except Exception as error:
        log.info("%s is traced, and not made one op: %r", declaration.name, error)
        return None
    # The name is the same in every process, so that compiled graphs can be cached on disk.
    signature = repr((identity, template, structure, op.autocast, op.layouts))
    op.name = f"{declaration.name}:{digest(signature.encode())}"
    while _ops.setdefault(op.name, op).run is not run:
        op.name += "+"
    _library()
    return op, [leaf for leaf in leaves if isinstance(leaf, (torch.Tensor, *SYMBOLS))]


def _emit_op(name: str, nesting: Any, operands: Sequence[Any]) -> Any:
    """Puts a registered op in the graph. Dynamo traces this."""
    tensors = [each for each in operands if isinstance(each, torch.Tensor)]
    ints = [each for each in operands if isinstance(each, int)]
    floats = [each for each in operands if isinstance(each, float)]
    return _nested(nesting, iter(torch.ops.veritune.launch(name, tensors, ints, floats)))


def _nested(nesting: Any, tensors: Iterator[torch.Tensor]) -> Any:
    if nesting is None:
        return next(tensors)
    kind, is_namedtuple, inner = nesting
    parts = [_nested(part, tensors) for part in inner]
    return kind(*parts) if is_namedtuple else kind(tuple(parts))


def _nesting(results: Any) -> Any:
    if isinstance(results, torch.Tensor):
        return None
    if not isinstance(results, tuple | list):
        raise TypeError(f"its reference returns a {type(results).__name__}")
    return type(results), hasattr(results, "_make"), tuple(map(_nesting, results))


def _flat(results: Any) -> list[Any]:
    is_nested = isinstance(results, tuple | list)
    return [leaf for part in results for leaf in _flat(part)] if is_nested else [results]


def _order(result: torch.Tensor) -> tuple[int, ...]:
    """The axes from the outermost in memory. A result is either channels-last or contiguous."""
    if result.dim() == 4 and not result.is_contiguous():
        with contextlib.suppress(RuntimeError):
            if result.is_contiguous(memory_format=torch.channels_last):
                return _CHANNELS_LAST
    return tuple(range(result.dim()))


def _autocast(device: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def _empty(like: torch.Tensor, order: tuple[int, ...]) -> torch.Tensor:
    return torch.empty_permuted(like.shape, order, dtype=like.dtype, device=like.device)


def _fake_launch(name: str, *operands: Sequence[Any]) -> list[torch.Tensor]:
    """The op while it is compiled: empty tensors like the reference's results."""
    op = _ops[name]
    results = _flat(op.apply(op.reference, *operands))
    return [_empty(result, order) for result, (_, order) in zip(results, op.layouts, strict=True)]


def _real_launch(name: str, *operands: Sequence[Any]) -> list[torch.Tensor]:
    """The op when the graph runs: an ordinary call of the kernel."""
    op = _ops[name]
    results = _flat(op.apply(op.run, *operands))
    promised = [(dtype, len(order)) for dtype, order in op.layouts]
    if [isinstance(each, torch.Tensor) and (each.dtype, each.dim()) for each in results] != promised:
        raise VerituneError(
            f"{name.rpartition(':')[0]} and its reference differ in the number, dtypes or ranks of their "
            "results. torch.compile goes by the reference, so have it return what the kernel does."
        )
    # The graph assumes that each result is new memory, laid out as the reference's was.
    taken = {tensor.untyped_storage().data_ptr() for tensor in operands[0]}
    for index, (result, (_, order)) in enumerate(zip(results, op.layouts, strict=True)):
        memory = result.untyped_storage().data_ptr()
        is_laid_out = (result.permute(order) if order == _CHANNELS_LAST else result).is_contiguous()
        if memory in taken or result.storage_offset() or not is_laid_out:
            results[index] = _empty(result, order).copy_(result)
        taken.add(memory)
    return results


@functools.cache
def _library() -> torch.library.Library:
    """Defines the op, once. The cache keeps the library alive: torch drops its ops when it is freed."""
    library = torch.library.Library("veritune", "FRAGMENT")
    library.define(_SCHEMA, tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag))
    library.impl("launch", _real_launch, "CompositeExplicitAutograd")
    torch.library.register_fake("veritune::launch", _fake_launch, lib=library)
    return library
