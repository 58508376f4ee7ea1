"""TileLang as a `Compiler`. The pool and the launch meet in TileLang's own cache on disk.

That cache takes no locks, and an entry appears in it by one rename. Outputs come from torch's allocator, so
they get poison and guards as any tensor does.
"""

import contextlib
import functools
import importlib
import json
import re
import shutil
import sys
import traceback
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from veritune.storage.compilers import installed
from veritune.tuner.compilers import headers, toolkit
from veritune.tuner.compilers.intercepting import Intercepting, StandIn, replaced
from veritune.tuner.compilers.protocol import Binary, Compiler, Recognised, Trace, TraceEnded, is_instance
from veritune.tuner.failures import Cause

_OPTIONS = ("out_idx", "target", "target_host", "execution_backend", "pass_configs", "compile_flags")
_BUILDER = "tilelang.language.eager.builder"
# The other backends load what they have built, which takes a GPU context. They compile as they are launched.
_POOLED_BACKEND = "tvm_ffi"
# TVM gives these no type of their own.
_REFUSED = re.compile(
    r"Failed to set the allowed dynamic shared memory size to (\d+)"
    r"|CUDALaunch Error: CUDA_ERROR_(INVALID_VALUE|LAUNCH_OUT_OF_RESOURCES)"
)


class TileLang(Intercepting):
    """Kernels that call functions under `tilelang.jit`, or what `tilelang.compile` returns."""

    name, title = "tilelang", "TileLang"
    packages, entry_points = ("tilelang", "tvm", "tvm_ffi"), ("tilelang",)
    evaluates_annotations = True
    extra_compile_s = 30.0  # nvcc takes several seconds over TileLang's headers alone.

    def recognise(self, value: Any) -> Recognised | None:
        if "tilelang" not in sys.modules:
            return None
        if is_instance(value, "tilelang.jit", "JITImpl"):
            return Recognised(self, _function_of(value), _plain(_options_of(value)))
        if is_instance(value, _BUILDER, "Macro"):
            return Recognised(self, value.orig_func)
        if is_instance(value, "tilelang.autotuner.tuner", "AutoTuneImpl"):
            return Recognised(self, value.jit_impl, (value.configs,))
        if is_instance(value, "tilelang.jit.kernel", "JITKernel"):
            options = _options_of(value)
            return Recognised(self, value.prim_func, _plain({**options, "target": None, "target_host": None}))
        if is_instance(value, "tvm.tirx", "PrimFunc"):
            return Recognised(self, value.script(show_meta=True))
        return None

    def tools(self, strings: Collection[str]) -> list[Compiler]:
        return [toolkit.NVCC]

    def version(self, *, on_cpu: bool) -> str:
        return installed("tilelang") or ""

    def prepare_child(self) -> None:
        importlib.import_module("tilelang")  # Not before the fork, since the import starts CUDA.

    def reduce(
        self, value: Any, signature_globals: Mapping[str, Any], *, same_binaries: bool
    ) -> tuple[Any, ...] | None:
        """Each is made anew from its function, without what it has compiled."""
        if is_instance(value, "tilelang.jit.kernel", "JITKernel"):
            return functools.partial(sys.modules["tilelang"].compile, **_options_of(value)), (
                value.prim_func,
            )
        if is_instance(value, "tilelang.jit", "JITImpl"):
            decorator = functools.partial(sys.modules["tilelang"].jit, **_options_of(value))
            function = _function_of(value)
        elif is_instance(value, _BUILDER, "Macro"):
            decorator, function = sys.modules[_BUILDER].macro, value.orig_func
        else:
            return None
        state = {"undecorated": (decorator, function, dict(signature_globals))}
        return object.__new__, (type(value),), state

    def finish_copies(self, copies: Sequence[Any]) -> None:
        """A decorator reads its function's globals, so it runs only now that those are whole."""
        for copy in (each for each in copies if "undecorated" in vars(each)):
            decorator, function, signature_globals = vars(copy).pop("undecorated")
            function.__globals__.update(signature_globals)
            vars(copy).update(vars(decorator(function)))

    @contextlib.contextmanager
    def trace(self, trace: Trace) -> Iterator[None]:
        from tilelang.autotuner import AutoTuner

        def end(*args: Any, **kwargs: Any) -> None:
            raise TraceEnded  # TileLang's own tuner would time launches that do nothing, and keep the winner.

        # It gets as far as the first only if the call leaves it something to tune. Old releases lack that.
        step = next(name for name in ("_prepare_compile_execution", "run") if hasattr(AutoTuner, name))
        with replaced(AutoTuner, **{step: end}), super().trace(trace):
            yield

    def build(self, function: Any, recipe: Any) -> str:
        from tilelang.cache import _resolve_cache_dispatch

        key, prim_func, target, target_host, options = recipe
        cache, context, _ = _resolve_cache_dispatch(target, target_host, _POOLED_BACKEND, False)
        cache.compile_to_disk(prim_func, key=key, backend_context=context, **options)
        return str(key)

    def clean_up(self, key: str, pid: int) -> None:
        from tilelang.cache.cuda_binary_cache import CUDABinaryCache
        from tilelang.cache.kernel_cache import KernelCache

        kernels, cubins = (Path(cache._get_staging_root()) for cache in (KernelCache, CUDABinaryCache))
        for staged in (*kernels.glob(f"{key}_{pid}_*"), *cubins.glob(f"*.{pid}.*")):
            shutil.rmtree(staged, ignore_errors=True)

    def diagnose(self, error: BaseException) -> Cause | None:
        frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
        modules = [frame.f_globals.get("__name__", "") for frame in frames]
        if _BUILDER in modules or "tilelang.cache.kernel_cache" in modules:
            return Cause.COMPILE_ERROR
        is_in_a_launch = "tilelang.jit.kernel" in modules
        return Cause.DOES_NOT_FIT if is_in_a_launch and _REFUSED.search(str(error)) else None

    def summarise(self, error: BaseException) -> tuple[BaseException, str] | None:
        if self.diagnose(error) is None:
            return None
        if refused := _REFUSED.search(str(error)):
            too_much = f"it needs {refused[1]} bytes of shared memory, which is more than the GPU has"
            return error, too_much if refused[1] else toolkit.TOO_MUCH
        # nvcc's output follows the whole source.
        return error, toolkit.first_error(str(error).rpartition("Compilation error:")[2]) or str(error)

    def _wrap(self) -> None:
        from tilelang import env
        from tilelang.cache.kernel_cache import KernelCache
        from tilelang.transform import pass_config

        # Before 0.1.16 nothing can be built for another process, so each config compiles as it is launched.
        original, is_pooled = KernelCache.cached, hasattr(KernelCache, "compile_to_disk")

        def cached(cache: Any, func: Any = None, out_idx: Any = None, *args: Any, **given: Any) -> Any:
            if (context := given.get("backend_context")) is None or args or not self._is_called_by_a_kernel():
                return original(cache, func, out_idx, *args, **given)
            passes = given.get("pass_configs") or {}
            given["compile_flags"] = _with_headers(func, given.get("compile_flags"), passes)
            kernel = None

            def uncached() -> Binary | None:
                nonlocal kernel  # To look it up twice would make TileLang print a warning.
                has_cache = is_pooled and env.is_cache_enabled()
                if kernel or not has_cache or context.execution_backend.name != _POOLED_BACKEND:
                    return None
                options = {"out_idx": out_idx, "compile_flags": given["compile_flags"]}
                options["pass_configs"] = pass_config.normalize_pass_configs(given.get("pass_configs"))
                key, kernel = cache.lookup(func=func, backend_context=context, **options)
                recipe = key, func, context.target, context.target_host, options
                return Binary(self, key, None, recipe) if kernel is None else None

            def load() -> Any:
                return kernel or original(cache, func, out_idx, **given)

            return self._intercept(_KernelStandIn(self, load, uncached, prim_func=func, out_idx=out_idx))

        KernelCache.cached = cached


class _KernelStandIn(StandIn):
    """During a trace it still returns outputs, so that the code goes on to the next kernel."""

    def __init__(self, *arguments: Any, prim_func: Any, out_idx: Any) -> None:
        super().__init__(*arguments)
        self.prim_func = prim_func
        outputs = [out_idx] if isinstance(out_idx, int) else out_idx or []
        self._outputs = [int(index) % len(prim_func.params) for index in outputs]

    def _unfilled_result(self, args: tuple[Any, ...]) -> Any:
        import torch
        from tilelang import tvm

        parameters, buffers = list(self.prim_func.params), self.prim_func.buffer_map
        inputs = (each for index, each in enumerate(parameters) if index not in self._outputs)
        sizes = {}
        for parameter, given in zip(inputs, args, strict=True):
            pairs = (
                zip(buffers[parameter].shape, given.shape, strict=True) if torch.is_tensor(given) else None
            )
            for size, value in pairs or [(parameter, given)]:
                if isinstance(size, tvm.tirx.Var) and isinstance(value, int):
                    sizes[size] = tvm.tirx.const(value, size.dtype)
        device = next((each.device for each in args if torch.is_tensor(each)), "cuda")
        simplify, outputs = tvm.arith.Analyzer().simplify, []
        for buffer in (buffers[parameters[index]] for index in self._outputs):
            shape = [int(simplify(tvm.tirx.stmt_functor.substitute(size, sizes))) for size in buffer.shape]
            outputs.append(torch.empty(shape, dtype=buffer.dtype.as_torch(), device=device))
        return outputs[0] if len(outputs) == 1 else outputs


def _function_of(jit: Any) -> Any:
    """The author's function under `tilelang.jit`. Old releases hold it as it is."""
    return getattr(jit.func, "orig_func", jit.func)


def _options_of(value: Any) -> dict[str, Any]:
    """The arguments of `tilelang.jit` or `tilelang.compile` that made a function or a kernel."""
    return {name: getattr(value, name) for name in _OPTIONS}


def _plain(options: Mapping[str, Any]) -> tuple[Any, ...]:
    """Those that were given. A fingerprint cannot look into a target, so that is written out."""
    given = ((name, each) for name, each in options.items() if each is not None)
    return tuple((name, str(each) if "target" in name else each) for name, each in given)


def _with_headers(prim_func: Any, flags: Any, pass_configs: Mapping[Any, Any]) -> Any:
    """A kernel's `compile_flags`, with one more if it includes the author's headers."""
    from tilelang import tvm

    # Its C++, such as a prelude, is among its strings. Its script has those escaped twice.
    values = (node.get("data") for node in json.loads(tvm.ir.save_json(prim_func))["nodes"])
    sources = [value for value in values if isinstance(value, str)]
    all_flags = _listed(pass_configs.get("tl.device_compile_flags")) + _listed(flags)
    added = headers.cache_flags(headers.read_by(sources, all_flags))
    return _listed(flags) + added if added else flags


def _listed(flags: Any) -> list[str]:
    return [flags] if isinstance(flags, str) else list(map(str, flags or ()))
