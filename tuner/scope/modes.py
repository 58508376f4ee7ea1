"""Torch's modes that change what a kernel computes: autocast, and the precision of float32 products.

A scope lists them with the call's arguments, and leaves out those that are as torch starts.
"""

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping

import torch

from veritune.storage.values import dtype_name
from veritune.tuner.declare.call import Call
from veritune.tuner.scope.name_analysis import Reads

Modes = Mapping[str, str]
_AUTOCAST = {f"torch.autocast({kind})": kind for kind in ("cpu", "cuda")}
_CUDA_MATMUL, _CUDA_CONV, _CPU_MATMUL, _CPU_CONV = (
    f"torch.backends.{name}.fp32_precision"
    for name in ("cuda.matmul", "cudnn.conv", "mkldnn.matmul", "mkldnn.conv")
)
# Each with torch's own names for it, and its value at the start.
_PRECISIONS = {
    _CUDA_MATMUL: ("cuda", "matmul", "ieee"),
    _CUDA_CONV: ("cuda", "conv", "tf32"),
    _CPU_MATMUL: ("mkldnn", "matmul", "ieee"),
    _CPU_CONV: ("mkldnn", "conv", "ieee"),
}
_GETTERS = {
    name: functools.partial(torch._C._get_fp32_precision_getter, backend, operation)
    for name, (backend, operation, _) in _PRECISIONS.items()
}


class CallInModes(Call):
    """A call that was made again from a record, and is to be tuned in that record's modes."""

    def __init__(self, call: Call, modes: Modes) -> None:
        super().__init__(*call.args, **call.kwargs)
        self.modes = dict(modes)


def of(workload: object) -> dict[str, str]:
    """The modes that a call or a dict of sizes is for."""
    return workload.modes if isinstance(workload, CallInModes) else current()


def current() -> dict[str, str]:
    """The modes of this thread."""
    modes = {
        name: str(torch.get_autocast_dtype(kind)).removeprefix("torch.")
        for name, kind in _AUTOCAST.items()
        if torch.is_autocast_enabled(kind)
    }
    for name, (*_, usual) in _PRECISIONS.items():
        if (precision := _GETTERS[name]().replace("none", "ieee")) != usual:
            modes[name] = precision
    return modes


def among(arguments: Mapping[str, str]) -> dict[str, str]:
    """The modes in a scope's `arguments`."""
    return {name: value for name, value in arguments.items() if kind_of(name)}


def without(arguments: Mapping[str, str]) -> dict[str, str]:
    """The rest of a scope's `arguments`."""
    return {name: value for name, value in arguments.items() if not kind_of(name)}


def kind_of(name: str) -> str | None:
    """What a message calls a mode. None for any other name."""
    return "autocast" if name in _AUTOCAST else "TF32 setting" if name in _PRECISIONS else None


def apply(modes: Modes) -> None:
    """Puts a job's child in these modes."""
    if modes == current():
        return
    for name, kind in _AUTOCAST.items():
        torch.set_autocast_enabled(kind, name in modes)
        if name in modes:
            torch.set_autocast_dtype(kind, getattr(torch, dtype_name(modes[name])))
    # The older switches come first: torch refuses to read one that disagrees with the newer ones.
    torch.set_float32_matmul_precision(
        {"tf32": "high", "bf16": "medium"}.get(modes.get(_CPU_MATMUL, ""), "highest")
    )
    if _CPU_MATMUL not in modes:
        torch.backends.cuda.matmul.allow_tf32 = _CUDA_MATMUL in modes
    torch.backends.cudnn.allow_tf32 = _CUDA_CONV not in modes
    for name, (backend, operation, usual) in _PRECISIONS.items():
        torch._C._set_fp32_precision_setter(backend, operation, modes.get(name, usual))


class ModeUse:
    """Which modes can reach a kernel.

    All can reach a plain torch kernel. Compiled code ignores them, so they reach a kernel that launches such
    code only through its Python: if that calls an op which autocast changes, or asks what the modes are.
    """

    def __init__(self, reads: Reads, *, builds_binaries: bool, calls_unseen_code: bool) -> None:
        def names(*parts: str) -> bool:
            return any(part in name for name in reads.attributes | reads.variables for part in parts)

        has_ops = calls_unseen_code or any(name in _autocast_operations() for name in reads.operations)
        self._always = has_ops or not builds_binaries
        self._asks_autocast, self._asks_precision = names("autocast"), names("tf32", "_precision")
        self.matters = self._always or self._asks_autocast or self._asks_precision
        rare = [_CPU_MATMUL] * (has_ops or self._asks_precision) + [_CUDA_CONV] * names("conv", "cudnn")
        # The precisions that `check` does not cover, for a kernel that may depend on them.
        self.getters = [_GETTERS[name] for name in rare]

    def scoped(self, modes: Modes, device: torch.device, tensors: Iterable[torch.Tensor]) -> dict[str, str]:
        """Those of `modes` that can change a call on these tensors."""
        floats = (
            {str(t.dtype).removeprefix("torch.") for t in tensors if t.is_floating_point()} if modes else ()
        )

        def counts(name: str) -> bool:
            if name in _PRECISIONS:
                return self._always or (self._asks_precision and "float32" in floats)
            is_cast = self._always or (self._asks_autocast and floats != {modes[name]})
            return is_cast and _AUTOCAST[name] == device.type

        return {name: value for name, value in modes.items() if counts(name)}


@functools.cache
def _autocast_operations() -> frozenset[str]:
    """The names of the ops that autocast changes, as torch's dispatcher has them."""
    listed = map(torch._C._dispatch_get_registrations_for_dispatch_key, ("AutocastCPU", "AutocastCUDA"))
    return frozenset(name.partition("::")[2].partition(".")[0] for names in listed for name in names)


# For the key of a call. Reading each mode would add a third to a lookup. Dynamo's guard checks in one call
# that none has changed, so `latest` holds such a check, with the key of the modes for which it is true.
latest: list[tuple[Callable[[], bool], Hashable]] = [(bool, None)]


def renewed_key() -> Hashable:
    """The key of this thread's modes, deterministic algorithms included. It also renews `latest`."""
    key = f"{current()}{torch.are_deterministic_algorithms_enabled()}"
    latest[0] = torch._C._dynamo.guards.GlobalStateGuard().check, key
    return key
