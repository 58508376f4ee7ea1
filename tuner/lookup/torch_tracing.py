"""Reading and writing the variables of a function while Dynamo traces it."""

import copy
import dataclasses
from collections.abc import Iterable
from typing import Any

import torch


class Frame:
    """`context` is what `torch._dynamo.comptime` gives to the function that it calls."""

    def __init__(self, context: Any) -> None:
        self._tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
        self._variables: dict[int, Any] = {}

    def value(self, name: str) -> Any:
        """A local variable, with fake tensors and symbols for what the graph computes."""
        return self._value(self._tracer.symbolic_locals[name])

    def leaves(self, values: Iterable[Any]) -> Any:
        """Tensors and symbols that `value` gave, as a list for `append`."""
        from torch._dynamo.variables import TupleVariable

        return TupleVariable([self._variables[id(value)] for value in values])

    def append(self, name: str, *values: Any) -> None:
        from torch._dynamo.variables import VariableTracker

        for value in values:
            is_built = isinstance(value, VariableTracker)
            variable = value if is_built else VariableTracker.build(self._tracer, value)
            self._tracer.symbolic_locals[name].call_method(self._tracer, "append", [variable], {})

    def guard_identity(self, name: str) -> None:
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
        """Its tensors are read through Dynamo, which then guards them."""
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
