"""Watches whether a program reads a tensor again before it frees it.

A tensor can be watched if no other tensor, and nothing in C++, holds its memory. Every use then starts at its
Python object, which gets a class that reports the first one, from Python or from torch's dispatcher. In
doubt, a tensor is alive.
"""

import contextlib
import functools
import gc
import inspect
import sys
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from veritune.storage import settings
from veritune.storage.bounded import Bounded
from veritune.storage.errors import VerituneError
from veritune.storage.wording import listing
from veritune.tuner.declare.call import tensors_in
from veritune.tuner.scope.symbols import never_trace

# C++ calls the program's functions through these modules, and takes the tensors that they return unseen.
_GATEWAYS = ("torch.autograd.function", "torch._library.custom_ops")
_METADATA = {
    *("shape", "dtype", "device", "layout", "ndim", "itemsize", "nbytes", "is_cuda", "requires_grad"),
    *("size", "stride", "dim", "numel", "element_size", "is_contiguous", "get_device", "__len__"),
    *("empty_like", "zeros_like", "ones_like", "full_like", "new_empty", "new_zeros", "new_ones", "new_full"),
}
_READS_ONLY_THE_FIRST = {"to", "type_as", "view_as", "reshape_as", "expand_as"}
_Identity = tuple[int, int, int]


@dataclass
class _History:
    """What became of the inputs of one kernel's launches from one call path."""

    has_died: bool = False
    was_read: bool = False


_histories = Bounded[Hashable, _History](4096)


class InputWatch:
    """Follows some inputs of one launch until they are read or freed. It keeps none of them alive."""

    def __init__(
        self, kernel: str, inputs: Mapping[str, Any], history: _History, gateway: _Identity | None
    ) -> None:
        self._kernel, self._names, self._history, self._gateway = kernel, list(inputs), history, gateway
        self._tensors = [weakref.ref(each) for tensor in inputs.values() for each in _with_base(tensor)]
        self._storages = [weakref.ref(tensor.untyped_storage()) for tensor in inputs.values()]
        self._left, self._is_read, self._is_overwritten = len(inputs), False, False
        self._owners: list[int] = []  # Of each storage, as the watch starts.

    @classmethod
    def of(cls, kernel: str, key: Hashable, inputs: Mapping[str, Any]) -> "InputWatch | None":
        """A watch for the launch that is about to be made with `key`, or None if that would be blind."""
        frames = [frame for frame in _stack() if not _module(frame).startswith("veritune.tuner.")]
        gateway = next(map(_identity, filter(None, map(_gateway_at, frames))), None)
        is_in_a_hook = gateway is None and torch._C._current_graph_task_id() != -1
        if is_in_a_hook or not all(map(_is_sole_owner, inputs.values())):
            return None
        path = key, *inputs, *((f.f_code.co_filename, f.f_code.co_firstlineno, f.f_lasti) for f in frames)
        return cls(kernel, inputs, _histories.get(path) or _histories.put(path, _History()), gateway)

    @property
    def is_proven(self) -> bool:
        """Whether an earlier launch from this call path left its inputs unread, and none was read again."""
        return self._history.has_died and not self._history.was_read

    @property
    def is_dead(self) -> bool:
        return not self._left and not self._is_read

    @property
    def is_decided(self) -> bool:
        return not self._left or self._is_read

    @property
    def is_unread(self) -> bool:
        """Whether nothing can have read the inputs so far, though they may be alive."""
        self._look_for_aliases()
        return self.is_dead or not (self._is_read or self._gateway)

    def start(self, *, is_overwritten: bool = False) -> None:
        """Call it after the launch. If that has overwritten the inputs, reading one is an error."""
        self._is_overwritten = is_overwritten
        if settings.interpreting():  # Each of its launches leaves the storages in a cycle.
            gc.collect()
        for tensor in self._living():
            if type(tensor) is not torch.Tensor:  # A launch within this one has begun a watch.
                return
            _Watched.begin(tensor, self)
            weakref.finalize(tensor, self._look_for_aliases).atexit = False
        self._owners = self._count_owners()
        for storage in self._storages:
            weakref.finalize(storage(), self._freed).atexit = False

    def stop(self) -> None:
        """Gives the tensors their own class again. From then on they count as read."""
        self._is_read = True
        for tensor in self._living():
            if type(tensor) is _Watched:
                _Watched.end(tensor)

    def note_read(self, *, is_in_use: bool = False) -> None:
        """A tensor that an op has in use must stay as it is, until Python next uses it."""
        if not is_in_use:
            self.stop()
        self._is_read = self._history.was_read = True
        if self._is_overwritten:
            raise VerituneError(
                f"{self._kernel} has overwritten {listing(self._names)} as workspace, because earlier calls "
                "from the same lines never used it again. This one does. Pass the kernel a copy of it."
            )

    def _living(self) -> list[torch.Tensor]:
        return [tensor for reference in self._tensors if (tensor := reference()) is not None]

    def _count_owners(self) -> list[int]:
        return [0 if (storage := each()) is None else _owners_of(storage) for each in self._storages]

    def _look_for_aliases(self) -> None:
        """`other.data = tensor` and DLPack take a tensor's memory with no op, and may then read it."""
        if any(now > then for now, then in zip(self._count_owners(), self._owners, strict=False)):
            self._is_read = self._history.was_read = True

    def _freed(self) -> None:
        if self._gateway and self._gateway not in map(_identity, _stack()):  # C++ may have read it.
            self._is_read = self._history.was_read = True
        self._left -= 1
        self._history.has_died |= self.is_dead


class _Watched(torch.Tensor):
    """The class of a tensor while it is watched. Triton's launches show here too, as they call `data_ptr`.

    `torch.as_tensor`, `backward`, `vmap` and TorchScript pass `__torch_function__` by. The dispatcher reports
    only a tensor that was made as a subclass, so the object trades its C++ tensor for such an alias, and
    keeps its own as `_plain`. It cannot if autograd or a view depends on that.
    """

    @staticmethod
    def begin(tensor: torch.Tensor, watch: InputWatch) -> None:
        if not tensor.requires_grad:
            alias = torch.Tensor._make_subclass(_Watched, tensor)
            alias.__class__ = torch.Tensor  # type: ignore[assignment]
            if _trade(tensor, alias):
                vars(tensor)["_plain"] = alias
        vars(tensor)["_watch"], tensor.__class__ = watch, _Watched

    @staticmethod
    def end(tensor: torch.Tensor) -> None:
        """While C++ holds the alias, the class stays, and passes every op on."""
        if "_plain" not in vars(tensor) or _trade(tensor, _plain(tensor)):
            tensor.__class__ = torch.Tensor
            for name in ("_watch", "_plain"):
                vars(tensor).pop(name, None)

    @classmethod
    @never_trace
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        for tensor in tensors_in([args, kwargs]):
            if type(tensor) is cls:
                vars(tensor)["_watch"].note_read(is_in_use=True)
        args, kwargs = tree_map_only(cls, _plain, (args, kwargs or {}))
        return func(*args, **kwargs)

    @classmethod
    @never_trace
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        name = func.__self__.__name__ if name == "__get__" else name
        used = [] if name in _METADATA else args[:1] if name in _READS_ONLY_THE_FIRST else [args, kwargs]
        for tensor in tensors_in(used):
            if type(tensor) is cls:
                vars(tensor)["_watch"].note_read()
        args, kwargs = tree_map_only(cls, _plain, (args, kwargs or {}))
        if all(type(tensor) is not cls for tensor in tensors_in([args, kwargs])):
            return func(*args, **kwargs)  # Any other subclass among them gets its turn.
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    return vars(tensor).get("_plain", tensor)  # type: ignore[no-any-return]


def _trade(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Swaps the C++ tensors of two objects, unless anything else refers to one of them."""
    with torch._C.DisableTorchFunctionSubclass(), contextlib.suppress(RuntimeError):
        if one._use_count() == other._use_count() == 1:  # type: ignore[attr-defined, unused-ignore]
            torch._C._swap_tensor_impl(one, other)
            return True
    return False


class Verdicts:
    """Holds what is to be reported of some launches, until it is known whether their inputs are dead."""

    def __init__(self) -> None:
        self._waiting: dict[Hashable, tuple[InputWatch, Callable[[bool], None]]] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._waiting

    def expect(self, key: Hashable, watch: InputWatch, conclude: Callable[[bool], None]) -> None:
        self._waiting[key] = watch, conclude

    def collect(self, launched: Hashable) -> None:
        """Concludes those that are decided. Inputs that outlast the next launch of their key are alive."""
        for key, (watch, _) in list(self._waiting.items()):
            if watch.is_decided or key == launched:
                self._conclude(key, watch.is_dead)

    def close(self, *, is_exit: bool) -> None:
        """Concludes them all. What is still unread when the process ends will never be read."""
        for key, (watch, _) in list(self._waiting.items()):
            self._conclude(key, watch.is_unread if is_exit else watch.is_dead)

    def _conclude(self, key: Hashable, is_dead: bool) -> None:
        if (found := self._waiting.pop(key, None)) is not None:  # Another thread may have come first.
            found[0].stop()
            found[1](is_dead)


def _is_sole_owner(value: object) -> bool:
    """Whether only this Python object, and that of its base if it is a view, can reach a tensor's memory."""
    if type(value) is not torch.Tensor or value.layout is not torch.strided:
        return False
    is_plain = all(type(each) is torch.Tensor for each in _with_base(value))
    # Memory that is shared with NumPy or with another process cannot be resized.
    is_torchs_own = value.untyped_storage().resizable() and (value.is_cuda or not value.is_shared())
    return is_plain and is_torchs_own and _owners(value) in _sole_owners()


def _owners(tensor: torch.Tensor) -> list[int]:
    storage = _owners_of(tensor.untyped_storage())
    return [storage, *(each._use_count() for each in _with_base(tensor))]  # type: ignore[attr-defined, unused-ignore]


def _owners_of(storage: torch.UntypedStorage) -> int:
    return torch._C._storage_Use_Count(storage._cdata)


@functools.cache
def _sole_owners() -> list[list[int]]:
    """The counts of a new tensor and of its only view. They differ between releases of torch."""
    with torch.inference_mode(False):
        tensor = torch.empty(1, device="cpu")
        return [_owners(tensor), _owners(tensor[:1])]


def _with_base(tensor: torch.Tensor) -> list[torch.Tensor]:
    return [tensor] if (base := tensor._base) is None else [tensor, base]


def _stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _gateway_at(frame: FrameType) -> FrameType | None:
    """The frame that waits while C++ runs the program's function, if this is either of the two."""
    if _module(frame) in _GATEWAYS:
        return frame
    # Where `Function.apply` is C++, as in torch 2.16, it has no frame. Its caller's stands in.
    has_no_frame = not inspect.ismethod(torch.autograd.Function.apply)
    return frame.f_back if has_no_frame and _is_a_forward(frame.f_code) else None


@functools.lru_cache(maxsize=4096)
def _is_a_forward(code: CodeType) -> bool:
    kinds = [torch.autograd.Function]
    for kind in kinds:  # The list grows as it is walked.
        kinds += kind.__subclasses__()
    return any(getattr(inspect.unwrap(kind.forward), "__code__", None) == code for kind in kinds)


def _identity(frame: FrameType) -> _Identity:
    """Stands for a frame that waits in one call. The frame itself would keep its variables alive."""
    return id(frame), id(frame.f_code), frame.f_lasti
