"""A call under torch.compile. Dynamo traces `traced_call`, which has the lookup done at compile time."""

import copy
import dataclasses
from collections.abc import Iterable
from typing import Any

import torch

from veritune.tuner.declare.call import Call
from veritune.tuner.declare.declaration import Function
from veritune.tuner.declare.errors import NotApplicable
from veritune.tuner.lookup import custom_op
from veritune.tuner.lookup.dispatch import Dispatcher
from veritune.tuner.scope.symbols import never_trace

_MOST_DECLINES = 1000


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
            return custom_op.launch(*answer)
        if dispatcher.graphs.generation:  # Reading it guards the graph on it.
            try:
                return dispatcher.function(*args, **kwargs, config=answer[0])
            except NotApplicable:
                continue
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
    if dispatcher.code.builds_binaries and declaration.reference is not None and not writes:

        def reference(*args: Any, **kwargs: Any) -> Any:
            given = declaration.signature.bind(Call(*args, **kwargs))
            return declaration.signature.prepare(declaration.reference, given)()

        identity = declaration.name, dispatcher.code.digest, dispatcher.judge.digest
        registered = custom_op.register(identity, frame.value("kernel"), reference, call)
        if registered is not None:
            op, operands = registered
            frame.append("answer", op.name, op.nesting, frame.as_variables(operands))
            return
    plan = dispatcher.traced_plan(arguments, declined)
    dispatcher.report_miss(plan, arguments, is_counted=not declined)
    frame.append("answer", dict(plan.choice.config))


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
            names = [
                n for n, part in getattr(value, "__dict__", {}).items() if isinstance(part, torch.Tensor)
            ]
        traced = copy.copy(value) if names else value
        for name in names:
            object.__setattr__(traced, name, self._value(variable.var_getattr(self._tracer, name)))
        return traced
