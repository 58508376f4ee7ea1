"""Seeing into Triton's function objects. This never imports Triton: if nothing else has, there are none."""

import sys
from typing import Any

_JIT_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline", "launch_metadata")


def _is(value: object, module: str, name: str) -> bool:
    kind = getattr(sys.modules.get(f"triton.{module}"), name, None)
    return kind is not None and issubclass(type(value), kind)


def constexpr_value(value: Any) -> Any:
    return value.value if _is(value, "language.core", "constexpr") else value


def is_jit(value: object) -> bool:
    """Whether this came from `triton.jit` or `triton.constexpr_function`, compiled or interpreted."""
    return _is(value, "runtime.jit", "JITCallable") or _is(
        value, "runtime.interpreter", "InterpretedFunction"
    )


def unwrap(value: Any) -> tuple[Any, tuple[Any, ...]] | None:
    """What one of Triton's decorators wraps, and those of its arguments that change what runs."""
    if is_jit(value):
        options = jit_options(value)
        return value.fn, tuple(tuple(options.get(name) or ()) for name in _JIT_OPTIONS[:2])
    if _is(value, "runtime.autotuner", "Heuristics"):
        return value.fn, tuple(value.values.items())
    if _is(value, "runtime.autotuner", "Autotuner"):
        return value.fn, tuple(tuple(sorted(config.all_kwargs().items())) for config in value.configs)
    return None


def autotuner_in(value: Any) -> Any:
    """The autotuner that this is, or that stands under its heuristics. None if there is none."""
    while _is(value, "runtime.autotuner", "Heuristics"):
        value = value.fn
    return value if _is(value, "runtime.autotuner", "Autotuner") else None


def jit_options(value: Any) -> dict[str, Any]:
    if _is(value, "runtime.interpreter", "InterpretedFunction"):
        return dict(value.kwargs)
    if _is(value, "runtime.jit", "JITFunction"):
        return {name: getattr(value, name) for name in _JIT_OPTIONS} | {"repr": value._repr}
    return {}


def known_cache_key(value: Any) -> str | None:
    """Triton's key for a function depends on which of its helpers it has hashed before.

    So another process can only arrive at the same key, and the same files in the cache, by being told it.
    """
    return getattr(value, "hash", None)


def with_cache_key(value: Any, key: str | None) -> Any:
    if key is not None:
        value.hash = key
    return value
