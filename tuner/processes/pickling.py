"""Sending kernels and arguments to a child, from a module, a script, a closure or a notebook cell.

These pickles only ever pass between a process and its own children.
"""

import ast
import contextlib
import functools
import importlib
import io
import linecache
import marshal
import operator
import pickle
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from importlib.machinery import ModuleSpec
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import torch

from veritune.tuner import compilers
from veritune.tuner.checking.copies import (
    Storage,
    add_attributes,
    bytes_of,
    storage_from,
    storage_key,
    unwrap,
)
from veritune.tuner.compilers.protocol import IN_MEMORY, Compiler
from veritune.tuner.declare.space import Space
from veritune.tuner.lookup.kernel import Kernel
from veritune.tuner.scope import sources
from veritune.tuner.scope.references import is_installed, is_platform

# These are made anew in the child, because what they hold or guard belongs to this process's threads.
_THREAD_OBJECTS: dict[type, Callable[[], object]] = {
    type(make()): make for make in (threading.Lock, threading.RLock, threading.local)
}


class _SharedStorage:
    """A storage, pickled once however many tensors view it."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    def __reduce__(self) -> tuple[Any, ...]:
        storage = self._storage
        data = bytes_of(storage).to("cpu", copy=True)  # NumPy would pin the size of the caller's own.
        return _storage, (data.numpy(), storage.device, storage.data_ptr() % 16)


@dataclass(frozen=True)
class _SetAside:
    """Stands for a storage that travels apart from the pickle, by its place among those."""

    index: int


class _Unpickler(pickle.Unpickler):
    """Puts back the storages that were set aside."""

    def __init__(self, file: io.BytesIO, gpu_storages: Sequence[Storage]) -> None:
        super().__init__(file)
        self._gpu_storages = gpu_storages

    def persistent_load(self, index: int) -> Storage:
        return self._gpu_storages[index]


def _storage(data: Any, device: torch.device, misalignment: int) -> Storage:
    return storage_from(torch.from_numpy(data), device, misalignment)


def _tensor(storage: Storage, dtype: torch.dtype, *view: Any) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *view)


def _sendable_attributes(tensor: torch.Tensor) -> dict[str, Any]:
    """Engines hang loaders and process groups on their weights. Those stay here, as no kernel needs them."""
    attributes = {}
    for name, value in vars(tensor).items():
        with contextlib.suppress(Exception):
            if torch.is_tensor(value) or (not callable(value) and cloudpickle.dumps(value)):
                attributes[name] = value
    return attributes


def _cached(function: FunctionType, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _named(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def _is_importable(name: str) -> bool:
    """Whether a child would get this very module by importing its name."""
    module, top = sys.modules.get(name), name.partition(".")[0]
    # A module that is still being imported is a script in all but name: importing it would tune again.
    if name == "__main__" or module is None or getattr(module.__spec__, "_initializing", False):
        return False
    found, loaded = _find(top, tuple(sys.path)), getattr(sys.modules.get(top), "__spec__", None)
    return found is not None and found.origin == getattr(loaded, "origin", "")


@functools.lru_cache(maxsize=256)
def _find(package: str, _path: tuple[str, ...]) -> ModuleSpec | None:
    # Not importlib.util.find_spec, which answers from sys.modules.
    specs = (finder.find_spec(package, None) for finder in sys.meta_path if hasattr(finder, "find_spec"))
    return next(filter(None, specs), None)


def _by_name(value: object, function: Any, by_value: set[str]) -> tuple[Any, ...] | None:
    """How to find again what a decorator made of `function`, if its module has it under that name."""
    module, name = getattr(function, "__module__", None) or "__main__", getattr(function, "__name__", "")
    if module in by_value or not _is_importable(module):
        return None
    return (_named, (module, name)) if getattr(sys.modules[module], name, None) is value else None


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Knows tensors, kernels and the compilers' objects. `files` gathers the source of the code it sends."""

    def __init__(
        self,
        file: io.BytesIO,
        by_value: set[str],
        snapshot: sources.Snapshot,
        jit_by_value: bool,
        gpu_storages: list[Storage] | None,
    ) -> None:
        super().__init__(file)
        self._gpu_storages = gpu_storages
        self._by_value, self._snapshot, self._jit_by_value = by_value, dict(snapshot), jit_by_value
        self._storages: dict[int, _SharedStorage | _SetAside] = {}
        self.files: dict[str, str] = {}
        self.copies: dict[str, list[Any]] = {}  # What each compiler has reduced.
        self.registrations = contextlib.ExitStack()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and (type(value) is not torch.Tensor or vars(value)):
            contents, wrap = unwrap(value)
            return operator.call, (wrap, contents), _sendable_attributes(value), None, None, add_attributes
        if isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_quantized:
            # Pickle alone loses aliasing, and torch.save refuses two dtypes on one storage.
            value = value.detach().resolve_conj().resolve_neg()
            storage = self._storage_of(value)
            return _tensor, (storage, value.dtype, value.storage_offset(), tuple(value.shape), value.stride())
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)  # cloudpickle drops the name of its file.
        if isinstance(value, Kernel):
            self._snapshot |= value.snapshot
            named = _by_name(value, value.declaration.function, self._by_value)
            return named or (Kernel, (value.declaration, value.snapshot))
        if (found := compilers.recognise(value)) is not None:
            names = {}
            if isinstance(found.source, FunctionType):
                may_name = not self._jit_by_value or is_platform(found.source.__module__)
                if may_name and (named := _by_name(value, found.source, self._by_value)):
                    return named
                names = self._signature_globals(found.source)
            if recipe := found.compiler.reduce(value, names, same_binaries=self._jit_by_value):
                self.copies.setdefault(found.compiler.name, []).append(value)
                return recipe
        if isinstance(value, functools._lru_cache_wrapper):  # Pickle knows one only by its name.
            module, path = value.__module__, getattr(value, "__qualname__", "").split(".")
            held = sys.modules.get(module)
            for name in path:
                held = getattr(held, name, None)
            if held is not value or module in self._by_value or not _is_importable(module):
                return _cached, (value.__wrapped__, value.cache_parameters())
        if isinstance(value, ContextVar):
            with contextlib.suppress(LookupError):
                return functools.partial(ContextVar, default=value.get()), (value.name,)
            return ContextVar, (value.name,)
        if type(value) in _THREAD_OBJECTS:
            return _THREAD_OBJECTS[type(value)], ()
        if isinstance(value, ModuleType) and type(value) is not ModuleType and is_platform(value.__name__):
            # Such as torch.ops, which cloudpickle does not know.
            return importlib.import_module, (value.__name__,)
        if isinstance(value, type | FunctionType | ModuleType):
            module = value.__name__ if isinstance(value, ModuleType) else value.__module__
            self._send_by_value_if_needed(module)
        reduced = super().reducer_override(value)
        if isinstance(value, FunctionType) and reduced is not NotImplemented:
            # JIT compilers and fingerprints both read the source.
            file = value.__code__.co_filename
            if file not in self.files:
                self.files[file] = sources.read(file, self._snapshot)
        return reduced

    def _storage_of(self, tensor: torch.Tensor) -> _SharedStorage | _SetAside:
        if (key := storage_key(tensor)) not in self._storages:
            if tensor.is_cuda and self._gpu_storages is not None:
                self._storages[key] = _SetAside(len(self._gpu_storages))
                self._gpu_storages.append(tensor.untyped_storage())
            else:
                self._storages[key] = _SharedStorage(tensor.untyped_storage())
        return self._storages[key]

    def persistent_id(self, value: object) -> int | None:
        return value.index if type(value) is _SetAside else None

    def _send_by_value_if_needed(self, name: str) -> None:
        module = sys.modules.get(name)
        if module is None or is_platform(name) or name in cloudpickle.list_registry_pickle_by_value():
            return
        if name in self._by_value or (hasattr(module, "__file__") and not _is_importable(name)):
            cloudpickle.register_pickle_by_value(module)
            self.registrations.callback(cloudpickle.unregister_pickle_by_value, module)

    def _signature_globals(self, function: FunctionType) -> dict[str, Any]:
        node = sources.definition(function.__code__, self._snapshot)
        if node is None:
            return {}
        heads = [node.args, *sources.annotations_in(node)]
        names = {part.id for head in heads for part in ast.walk(head) if isinstance(part, ast.Name)}
        return {name: function.__globals__[name] for name in names if name in function.__globals__}


def pack(
    value: object,
    by_value: Iterable[str] = (),
    snapshot: sources.Snapshot | None = None,
    *,
    jit_by_value: bool = False,
    gpu_storages: list[Storage] | None = None,
    used: Iterable[Compiler] = (),
) -> bytes:
    """Code is sent by value if its module is in `by_value`, or if the child could not import it.

    With `jit_by_value`, so are all JIT functions, and they compile to the same cache entries as here.
    With `gpu_storages`, the memory of tensors on a GPU is left out, and is added to that list.
    The child is prepared for the `used` compilers before it unpacks anything else.
    """
    file = io.BytesIO()
    pickler = _Pickler(file, set(by_value), snapshot or {}, jit_by_value, gpu_storages)
    with pickler.registrations:
        pickler.dump((value, pickler.copies))  # `copies` is full by the time that its turn comes.
    return pickle.dumps((pickler.files, [compiler.name for compiler in used])) + file.getbuffer()


def unpack(packed: bytes, gpu_storages: Sequence[Storage] = ()) -> Any:
    file = io.BytesIO(packed)
    files, used = pickle.load(file)
    for name in compilers.KNOWN.keys() & used:  # Any other is registered by the kernel's own module.
        compilers.KNOWN[name].prepare_child()
    for name, text in files.items():
        if text:  # With no time of modification, linecache never looks at the disk again.
            linecache.cache[name] = len(text), None, io.StringIO(text).readlines(), name
    value, copies = _Unpickler(file, gpu_storages).load()
    for compiler, made in copies.items():
        compilers.KNOWN[compiler].finish_copies(made)
    return value


def own_modules(kernel: Kernel) -> dict[str, ModuleType]:
    """The modules that a kernel's code and checks come from, apart from installed packages.

    An installed package counts too if the source of one of its functions was changed after its import.
    """
    declaration = kernel.declaration
    functions = [*kernel.code.functions, *kernel.judge.functions, declaration.shape, declaration.where]
    names = {getattr(function, "__module__", None) or "__main__" for function in functions}
    names = (names | kernel.readings.reading({})[0].modules) - {"__main__"}
    modules = {n: sys.modules[n] for n in sorted(names) if n in sys.modules and not is_platform(n)}
    in_memory = (each for each in kernel.code.functions if each.__code__.co_filename.startswith(IN_MEMORY))
    changed = {(each.__module__ or "").partition(".")[0] for each in in_memory}
    return {n: m for n, m in modules.items() if not is_installed(n) or n.partition(".")[0] in changed}


def pack_kernel(kernel: Kernel, *, by_value: bool) -> bytes:
    """A kernel is sent by name if it can be, so that its module's set-up runs in the child too."""
    modules, used = set(own_modules(kernel) if by_value else ()), kernel.code.compilers
    if _by_name(kernel, kernel.declaration.function, modules) is None:
        # The space stays here, with whatever it refers to.
        kernel = Kernel(replace(kernel.declaration, space=Space(()), default=None), kernel.snapshot)
    # An autotuned function needs none of that set-up, and its library may take seconds to import.
    is_autotuned = compilers.recognise(getattr(kernel.declaration.function, "__wrapped__", None)) is not None
    return pack(kernel, modules, kernel.snapshot, jit_by_value=is_autotuned, used=used)
