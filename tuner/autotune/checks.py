"""Declaring how a real launch is checked, from the roles that its arguments were found to have."""

from typing import Any

import torch

from veritune.storage.wording import listing
from veritune.tuner.autotune.declaring import Extras, kernel_name
from veritune.tuner.autotune.in_worker import BySums, Inputs, Reference
from veritune.tuner.autotune.requests import Candidates
from veritune.tuner.checking.copies import copy_arguments
from veritune.tuner.checking.guards import POISONS, poison_view
from veritune.tuner.checking.inputs import differing_scalars
from veritune.tuner.checking.roles import Role, tensors_by_name
from veritune.tuner.declare.call import Call, tensors_in
from veritune.tuner.scope import references
from veritune.tuner.scope.arguments import describe_arguments, device_of

_PRODUCTS = {"dot", "dot_scaled"}


class Checks:
    def __init__(self, candidates: Candidates, extras: Extras, call: Call) -> None:
        self._candidates, self._extras, self._declaration = candidates, extras, candidates.kernel.declaration
        self._arguments = self._declaration.signature.bind(call)
        floats = (tensor.dtype for tensor in tensors_in(self._arguments) if tensor.is_floating_point())
        self.dtype = next(floats, torch.float32)
        # A product takes TF32 or 16-bit operands, so a value that rounds another way moves its result.
        codes = (code for f in candidates.kernel.code.functions for code in references.codes(f.__code__))
        has_product = any(_PRODUCTS.intersection(code.co_names) for code in codes)
        self.precision = extras.precision or ("tf32" if has_product else None)

    def declared(self, found: dict[str, Role]) -> tuple[dict[str, Any], Call, list[str]]:
        """Arguments for `tunable`, the call to tune on, and notes for the result."""
        extras, signature = self._extras, self._declaration.signature
        scratch = [kernel_name(name) for name in extras.scratch]
        roles = {name: role for name, role in found.items() if name not in scratch}

        def having(*wanted: Role) -> tuple[str, ...]:
            return tuple(name for name, role in roles.items() if role in wanted)

        outputs, mutates, sums = having("output"), having("patch", "updated", "sums"), having("sums")
        declared: dict[str, Any] = {
            "outputs": outputs,
            "mutates": mutates,
            "scratch": (*scratch, *having("workspace")),
            "precision": self.precision,
            "compare": extras.compare,
        }
        notes = []
        if having("workspace"):
            notes.append(
                f"Not compared, as each config lays it out its own way: {listing(having('workspace'))}."
            )
        if sums and extras.compare is None:
            declared["compare"] = BySums(signature.names, (*outputs, *mutates), sums, bool(self.precision))
            notes.append(f"Compared by the total, as partial sums: {listing(sums)}.")
        if extras.reference is not None:
            declared["reference"] = Reference(extras.reference, having("output", "patch", "updated", "sums"))
        if extras.inputs is not None:
            inputs = Inputs(extras.inputs, self._candidates.allowed)
            if unlike := self._unlike(inputs):
                notes.append(
                    f'The bucket was not checked: inputs makes "{unlike}" unlike that of this launch.'
                )
            else:
                declared["inputs"] = inputs
        # A reference that returns a whole tensor has the caller's values in the part that is not written.
        patches = having("patch") if extras.reference is None else ()
        arguments = copy_arguments(self._arguments) if patches else self._arguments
        for tensor in tensors_in(tensors_by_name({name: arguments[name] for name in patches})):
            poison_view(tensor, POISONS[0])  # Else it might hold the right answer, or garbage of any size.
        return declared, signature.unbind(arguments), notes

    def _unlike(self, inputs: Inputs) -> str | None:
        """An argument that `inputs` makes otherwise. It cannot be adapted: strides are arguments too."""
        real, declaration = self._arguments, self._declaration
        call = inputs(**declaration.shape_of(real), dtype=self.dtype, device=device_of(real))
        made = declaration.signature.bind(call)
        have, want = describe_arguments(made), describe_arguments(real)
        numbers = [
            str(path[0]) for path, value in differing_scalars(made, real).items() if type(value) is int
        ]
        unlike = [name for name in have | want if have.get(name) != want.get(name)] + numbers
        return unlike[0] if unlike else None
