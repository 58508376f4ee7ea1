"""Repeats a launch that Triton has made once, by calling the compiled kernel's launcher directly.

`LaunchKeys` gives a call a cheap key, and `repeater` makes the function that launches later calls with the
same key. Whenever Triton would do more than launch, such as call a hook or refuse a changed global, the
launch goes through Triton.

This code runs on every launch, so time any change to it with scripts/bench_launch.py.
"""

import copy
import dataclasses
import dis
import enum
import functools
import itertools
import operator
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from types import CodeType, FunctionType
from typing import Any

import torch
import triton
import triton.language as tl
from triton import knobs
from triton._C.libtriton import native_specialize_impl
from triton.backends.compiler import BaseBackend
from triton.compiler import CompiledKernel
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from veritune.storage.bounded import Bounded
from veritune.tuner.autotune import autotuner
from veritune.tuner.scope.overlaps import describe_overlaps, extent

# Launches a call. It takes the grid, the arguments, the keywords, and the raw values from `LaunchKeys.of`.
Repeat = Callable[[Any, tuple[Any, ...], dict[str, Any], tuple[Any, ...]], Any]
_runtime, _compilation = knobs.runtime, knobs.compilation
_FLAG_TYPES = frozenset((bool, int, str, type(None)))
_NO_TENSORS = (tl.dtype, tl.constexpr, torch.dtype, enum.Enum, triton.KernelInterface)

_MOST_FORMS, _MOST_INTS = 256, 1024
# A tensor's sizes are in no scope and no binary, so they are left out of the key.
# This gives its alignment and any unusual layout, and finds its address, p{0}, and its extent in bytes, n{0}.
_LAYOUT = (
    "(p{0} := a{0}.data_ptr()) & 15 if a{0}.is_contiguous() and (n{0} := a{0}.nbytes) < 2**31 "
    "else ((p{0} := a{0}.data_ptr()) & 15, layout(a{0}), (n{0} := extent(a{0})) < 0)"
)
_Layout = Callable[[torch.Tensor], Hashable]
_Keyer = Callable[..., tuple[Hashable, tuple[Any, ...]]]

_MOST_GRIDS = 256
# All that a grid function may use, if its results are to be cached.
_HELPERS = ("cdiv", "next_power_of_2")
_PURE = (triton, min, max, *(getattr(triton, name) for name in _HELPERS))
_ARITHMETIC_OPCODES = (
    *("RESUME", "COPY", "SWAP", "NOP", "NOT_TAKEN", "PUSH_NULL", "PRECALL", "CALL", "RETURN_", "BUILD_TUPLE"),
    *("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_FAST", "STORE_FAST", "LOAD_DEREF", "LOAD_GLOBAL"),
    *("BINARY_", "UNARY_", "COMPARE_OP", "IS_OP", "TO_BOOL", "POP_JUMP_", "JUMP_FORWARD"),
)


def repeater(fn: Any, config: Any, args: tuple[Any, ...], kwargs: dict[str, Any], compiled: Any) -> Repeat:
    """Returns a function that launches `config` on calls with the same key as this one, which ran `compiled`.

    A config's `pre_hook`, and any heuristics below the autotuner, run on every launch. They may ask for
    another binary each time, so their results are keyed in turn.
    """
    jit, heuristics = autotuner.unwrap(fn)
    settings, hook, names = config.all_kwargs(), config.pre_hook, jit.arg_names
    if hook is None and not heuristics:
        return _direct(jit, settings, args, kwargs, compiled)
    computed = dict(heuristics).keys()
    settings_left = {name: value for name, value in settings.items() if name not in computed}
    only_adds = hook is None and not computed & kwargs.keys()
    keys, binaries = LaunchKeys(jit), Bounded[Hashable, Repeat](1024)

    def repeat(grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any], raw: tuple[Any, ...]) -> Any:
        named, added = settings.copy(), {}
        named.update(zip(names, args), **kwargs)  # noqa: B905 - `strict` costs half a microsecond
        if hook is not None:
            hook(named.copy() if heuristics else named)
        for name, heuristic in heuristics:
            added[name] = named[name] = heuristic(named)
        kwargs, values = kwargs | added, tuple(added.values())
        key: Hashable
        if only_adds and _FLAG_TYPES.issuperset(kinds := tuple(map(type, values))):
            key, raw = (values, kinds), raw + values
        else:  # A hook may have changed a descriptor's block shape, or a tensor's memory.
            key, raw = keys.of(args, kwargs)
        if (known := binaries.get(key)) is not None:
            return known(grid, args, kwargs, raw)
        compiled = jit.run(*args, grid=grid, warmup=False, **kwargs, **settings_left)
        if key is not None:
            binaries.put(key, _direct(jit, settings_left, args, kwargs, compiled))
        return compiled

    return repeat


def _direct(jit: Any, settings: dict[str, Any], args: Any, kwargs: Any, compiled: Any) -> Repeat:
    """Returns a function that launches `compiled`, which Triton has just launched for this call."""

    def by_triton(grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any], _: tuple[Any, ...]) -> Any:
        return jit.run(*args, grid=grid, warmup=False, **kwargs, **settings)

    kind, run = type(jit), getattr(jit.run, "__func__", None)
    has_tritons_run = isinstance(jit, JITFunction) and getattr(run, "__globals__", {}).get("JITFunction")
    if not (has_tritons_run and isinstance(compiled, CompiledKernel)) or _needs_triton(jit):
        return by_triton

    # Work out once where each parameter's value comes from: the call, the config or a default.
    names, values = jit.arg_names, (*args, *kwargs.values())
    given = [*names[: len(args)], *kwargs]
    rest = {p.name: settings.get(p.name, p.default) for p in jit.params if p.name not in given}
    blank, constants = dict.fromkeys(names) | rest, tuple(rest.values())
    places = [[*given, *rest].index(name) for name in names]
    is_in_order = [*given, *rest] == names
    in_order = (
        operator.itemgetter(*places) if len(places) > 1 else lambda row: tuple(row[at] for at in places)
    )
    # Passing addresses skips Triton's check that the GPU can reach each tensor. The key holds their devices.
    takes_addresses = all(value.is_cuda for value in values if isinstance(value, torch.Tensor))
    # Triton refuses a launch once a global that was compiled in has changed.
    used = [
        (name, home, home.get(name), getattr(home.get(name), "value", None))
        for (name, _), (_, home) in jit.used_global_vals.items()
    ]
    launch, fixed, takes_a_tuple = _launcher(compiled)
    stream, device, debug = driver.active.get_current_stream, _device_getter(jit)(), jit.debug
    attributes, cache = vars(jit), jit.device_caches[device]
    tensors = {name for name, value in zip(given, values, strict=True) if isinstance(value, torch.Tensor)}
    grid_of = _GridCache([None if name in tensors else name for name in names]).of

    def meta(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        made = blank.copy()
        made.update(zip(names, args), **kwargs)  # noqa: B905 - `strict` costs half a microsecond
        return made

    def repeat(grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any], raw: tuple[Any, ...]) -> Any:
        is_patched = kind.run is not run or "run" in attributes or jit.debug is not debug
        if is_patched or _needs_triton(jit) or jit.device_caches.get(device) is not cache:
            return by_triton(grid, args, kwargs, raw)
        for name, home, held, value in used:
            if home.get(name) is not held or getattr(held, "value", None) is not value:
                return by_triton(grid, args, kwargs, raw)
        row = (raw if takes_addresses else (*args, *kwargs.values())) + constants
        if not is_in_order:
            row = in_order(row)
        if callable(grid):
            grid = grid_of(grid, row, meta, args, kwargs)
        rank = len(grid)
        head = grid[0], grid[1] if rank > 1 else 1, grid[2] if rank > 2 else 1, stream(device)
        launch(*(head + fixed + ((row,) if takes_a_tuple else row)))
        return compiled

    return repeat


def _needs_triton(jit: Any) -> object:
    """Whether a launch has hooks to call at present, or needs a debug or instrumented binary."""
    try:
        hooks = _runtime.launch_enter_hook.calls or _runtime.launch_exit_hook.calls
    except AttributeError:  # A chain of hooks has been replaced, by one hook or by None.
        both = _runtime.launch_enter_hook, _runtime.launch_exit_hook
        hooks = any(getattr(hook, "calls", hook) for hook in both)
    return (
        hooks
        or jit.pre_run_hooks
        or _runtime.debug
        or _compilation.instrumentation_mode
        or _runtime.add_stages_inspection_hook
    )


def _device_getter(jit: Any) -> Callable[[], Any]:
    """Returns a fast function that gives the device Triton would launch on. In the interpreter, that is 0."""
    if not isinstance(jit, JITFunction):
        return int
    ask = driver.active.get_current_device
    if ask is not torch.cuda.current_device:
        return ask  # type: ignore[no-any-return]
    torch.cuda.init()
    return torch._C._cuda_getDevice


def _launcher(compiled: Any) -> tuple[Callable[..., None], tuple[Any, ...], bool]:
    """Returns what to call, the values between the stream and the arguments, and whether those go as a tuple.

    What a launcher passes to its C function differs between versions of Triton. So a copy of the launcher is
    called once, with a spy in place of that function.
    """
    launcher, fixed = compiled.run, (compiled.function, compiled.packed_metadata, None, None, None)
    sizes = [getattr(launcher, f"{kind}_scratch_size", None) for kind in ("global", "profile")]
    if sizes == [0, 0] and "launch" in vars(launcher) and not getattr(launcher, "gsan_enabled", False):
        passed: list[Any] = []
        spy, head, argument = copy.copy(launcher), (2, 3, 5, 7), object()
        spy.launch = lambda *words: passed.extend(words)
        spy(*head, *fixed, argument)
        if tuple(passed[:4]) == head and passed[-1] in (argument, (argument,)):
            return launcher.launch, tuple(passed[4:-1]), passed[-1] is not argument
    return launcher, fixed, False


class LaunchKeys:
    """Makes cheap keys for calls. Two keys are equal only for calls of one scope, one shape and one binary.

    What the key needs of an argument follows from its name and type. So, like Triton's own binder, this
    generates one expression for each form of call, and a launch only evaluates it.

    Args:
        exact: The arguments whose values count. Of other numbers, only what Triton specialises on counts.
        layout: Describes a tensor that is huge or not contiguous. Scopes depend on that; binaries do not.
        written: The arguments whose overlaps with others count.
    """

    def __init__(
        self,
        jit: Any,
        exact: Iterable[str] = (),
        layout: _Layout = lambda _: None,
        written: Collection[str] = (),
    ) -> None:
        self._jit, self._layout, self._written = jit, layout, written
        parameters = jit.fn.__annotations__.items()
        constant = {name for name, annotation in parameters if "constexpr" in str(annotation)}
        self._specialised = set(jit.arg_names) - constant - set(exact)
        self._keyers: dict[tuple[Any, ...], _Keyer] = {}
        self._latest: dict[Hashable, _Keyer] = {}

    def of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Hashable, tuple[Any, ...]]:
        """Returns the key, or None if there is none, and the raw values, with an address for each tensor."""
        values = (*args, *kwargs.values()) if kwargs else args
        names = (len(args), *kwargs) if kwargs else len(args)
        try:
            # Calls that name the same arguments mostly have the same types. If not, the keyer gives False.
            if (keyer := self._latest.get(names)) is not None and (found := keyer(*values)):
                return found
            form = (*kwargs, *map(type, values))
            keyer = self._latest[names] = self._keyers.get(form) or self._add(form, len(args), len(kwargs))
            return keyer(*values)
        except (TypeError, ValueError, RuntimeError, OverflowError):
            return None, values  # Triton's own launch says what is wrong, if anything is.

    def _add(self, form: tuple[Any, ...], positional: int, named: int) -> _Keyer:
        """Generates the key function for a `form`: the names of the keywords, then the type of each value."""
        jit, device = self._jit, _device_getter(self._jit)
        backend = jit.device_caches[device()][3] if isinstance(jit, JITFunction) else BaseBackend
        is_by_alignment = getattr(backend, "supports_native_tensor_specialization", False)
        names = [*(jit.arg_names + [""] * positional)[:positional], *form[:named]]
        given, parts, raw = [], [], []
        for number, (name, kind) in enumerate(zip(names, form[named:], strict=True)):
            given.append(value := f"a{number}")
            raw.append(f"p{number}" if issubclass(kind, torch.Tensor) else value)
            specialised = f"specialise(backend, {value}, False, True, True)"
            if issubclass(kind, torch.Tensor):
                parts += [f"{value}.dtype", f"{value}.get_device()", _LAYOUT.format(number)]
                parts += [] if is_by_alignment else [specialised]
            elif kind in (int, float) and name in self._specialised:
                parts.append(f"specialise_int({value})" if kind is int else specialised)
            elif kind in (int, float, bool, str):
                parts.append(value)
            elif kind is not type(None):
                parts += [f"describe({value}, {name not in self._specialised}, layout)"]
                parts += [specialised] if name in self._specialised else []
        parts += self._overlap_part(names, form[named:])
        guard = "".join(f"type({value}) is type_{value} and " for value in given)
        source = f"lambda {', '.join(given)}: {guard}((form, device(), {_listed(parts)}), ({_listed(raw)}))"
        scope = {"form": object(), "device": device, "backend": backend, "describe": _describe}
        scope |= {f"type_{value}": kind for value, kind in zip(given, form[named:], strict=True)}
        scope["specialise_int"] = functools.lru_cache(_MOST_INTS)(  # Asking Triton takes twice as long.
            lambda number: str(native_specialize_impl(backend, number, False, True, True))
        )
        scope |= {"extent": extent, "overlaps": functools.partial(_overlaps, names, self._written)}
        if len(self._keyers) >= _MOST_FORMS:
            self._keyers.clear()
            self._latest.clear()
        # This is safe to evaluate: the source has only numbered names, and no text from the caller.
        keyer: _Keyer = eval(source, scope | {"specialise": native_specialize_impl, "layout": self._layout})
        return self._keyers.setdefault(form, keyer)

    def _overlap_part(self, names: list[str], kinds: Sequence[type]) -> list[str]:
        """Compares the addresses of plain tensors inline, and describes the overlaps if there are any."""
        holders = [
            n
            for n, kind in enumerate(kinds)
            if kind not in (*_FLAG_TYPES, float) and not issubclass(kind, _NO_TENSORS)
        ]
        pairs = [
            (a, b)
            for a, b in itertools.combinations(holders, 2)
            if names[a] in self._written or names[b] in self._written
        ]
        described = f"overlaps({_listed([f'a{number}' for number in range(len(kinds))])})"
        if not all(issubclass(kinds[number], torch.Tensor) for number in holders):  # A tuple or a descriptor.
            return [described] if self._written else []
        tests = " or ".join(f"-n{b} < p{b} - p{a} < n{a}" for a, b in pairs)
        return [f"({tests}) and {described} or ()"] if pairs else []


def _overlaps(names: list[str], written: Collection[str], *values: Any) -> Hashable:
    return tuple(describe_overlaps(dict(zip(names, values, strict=True)), written).items())


def _listed(parts: list[str]) -> str:
    return "".join(f"{part}, " for part in parts)


def _describe(value: Any, is_exact: bool, layout: _Layout) -> object:
    """The part of a key for a tuple, a tensor descriptor, a dtype or any other unusual argument."""
    if isinstance(value, torch.Tensor):
        is_plain = value.is_contiguous() and value.numel() < 2**31
        return value.dtype, value.data_ptr() & 15, value.device, is_plain or layout(value)
    if isinstance(value, tuple | list):
        return type(value), *[_describe(part, is_exact, layout) for part in value]
    if isinstance(base := getattr(value, "base", None), torch.Tensor):
        padding = getattr(value, "padding", None) if dataclasses.is_dataclass(value) else value.dtype
        return _describe(base, is_exact, layout), padding
    if type(value) in (int, float) and not is_exact:
        return None
    hash(value)
    return type(value), value


class _GridCache:
    """Caches a grid function's results for one binary: its `triton.cdiv` calls can cost as much as a launch.

    Only a function whose bytecode shows it to be arithmetic on integers is cached. Any other is called every
    time. `names` are the kernel's parameters, with None in place of each tensor.
    """

    def __init__(self, names: Sequence[str | None]) -> None:
        self._names = list(names)
        self._last: tuple[CodeType | None, Any, dict[Hashable, Any]] = None, None, {}

    def of(self, grid: Any, row: Sequence[Any], meta: Callable[..., dict[str, Any]], *call: Any) -> Any:
        """Evaluates `grid`. `row` has each parameter's value, and `meta(*call)` makes the grid's argument."""
        if type(grid) is not FunctionType:
            return grid(meta(*call))
        code, reads, known = self._last
        if grid.__code__ is not code:
            code, reads, known = self._last = grid.__code__, self._places(grid.__code__), {}
        if reads is None:
            return grid(meta(*call))
        try:
            values = []  # Loops are quicker than comprehensions at this length.
            for name in reads[0]:
                values.append(grid.__globals__.get(name))
            for place in reads[1]:
                values.append(row[place])
            for cell in grid.__closure__ or ():
                values.append(cell.cell_contents)
            return known[key := tuple(values)]
        except KeyError:
            pass
        except (TypeError, ValueError):  # It closes over a list, or a name that has no value yet.
            return grid(meta(*call))
        made = grid(meta(*call))
        builtins = [name for name in reads[0] if name not in grid.__globals__]
        if _is_plain(key) and _is_plain(made) and set(builtins) <= {"min", "max"}:
            if len(known) >= _MOST_GRIDS:
                known.clear()
            known[key] = made
        return made

    def _places(self, code: CodeType) -> tuple[list[str], list[int]] | None:
        """The globals that a grid function reads, and the positions of the parameters that it reads."""
        reads = _read_by_grid(code)
        if reads is None or not all(key and key in self._names for key in reads[1]):
            return None
        return reads[0], [self._names.index(key) for key in reads[1]]


@functools.lru_cache(maxsize=1024)
def _read_by_grid(code: CodeType) -> tuple[list[str], list[str]] | None:
    """The globals and the keys of `meta` that a grid function reads, or None if it is not pure arithmetic."""
    if code.co_argcount != 1 or code.co_kwonlyargcount or code.co_cellvars:
        return None
    steps, meta, keys = list(dis.get_instructions(code)), code.co_varnames[0], []
    for number, step in enumerate(steps):
        is_helper = step.opname in ("LOAD_ATTR", "LOAD_METHOD") and step.argval in _HELPERS
        if not (is_helper or step.opname.startswith(_ARITHMETIC_OPCODES)):
            return None
        if "FAST" in step.opname and meta in (
            step.argval if isinstance(step.argval, tuple) else [step.argval]
        ):
            key, use = [*steps, step][number + 1 : number + 3]
            is_subscript = use.opname == "BINARY_SUBSCR" or use.argrepr == "[]"
            if not (step.argval == meta and key.opname == "LOAD_CONST" and is_subscript):
                return None
            keys.append(key.argval)
    return sorted({step.argval for step in steps if step.opname == "LOAD_GLOBAL"}), keys


def _is_plain(value: object) -> bool:
    """Whether a value is immutable or a pure function, so that a cached grid cannot go out of date."""
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return value is None or type(value) in (int, bool) or any(value is each for each in _PURE)
