"""The `Compiler` protocol: all that veritune knows about a kernel language."""

import contextlib
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, Protocol

from veritune.tuner.failures import Cause

# How the file name of a recognised function begins, if no file holds the source that is compiled.
IN_MEMORY = "<source "


def is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance`, for a class of a module that may not have been imported."""
    kind = getattr(sys.modules.get(module), name, None)
    return isinstance(kind, type) and issubclass(type(value), kind)


@dataclass(frozen=True)
class Recognised:
    """One of a compiler's objects, such as a JIT function, as it was found in a kernel's code.

    Attributes:
        source: What it compiles: a Python function, source text, or another such object that it wraps.
        options: The plain values that change what it compiles to.
        is_autotuned: It picks a config for itself, by the language's own autotuner.
    """

    compiler: "Compiler"
    source: Any
    options: tuple[Any, ...] = ()
    is_autotuned: bool = False


@dataclass(frozen=True)
class Binary:
    """Something to compile. Launches that need the same `key` share one compile.

    `function` is the part that many binaries have in common, and `recipe` is the rest.
    """

    compiler: "Compiler"
    key: str
    function: Any
    recipe: Any


@dataclass
class Trace:
    """What a config did while its launches were left out."""

    missing: list[Binary] = field(default_factory=list)
    launches: int = 0


class TraceEnded(BaseException):
    """A trace needs what only a compile or a launch gives. It is no Exception, which a kernel might catch."""


@dataclass(frozen=True)
class Interpreter:
    """A way to run a language's kernels on the CPU. It counts as a device of its own, with this `name`.

    Attributes:
        title: What a sentence calls it.
        switch: The setting that turns it on.
        hints: Known limits that may explain rejections, given a workload's dtype and their reasons.
    """

    name: str
    title: str
    switch: str
    is_on: Callable[[], bool]
    hints: Callable[[str | None, Sequence[str]], list[str]]


class Compiler(Protocol):
    """A kernel language. Subclass this, and override the parts that the language has.

    A program that does not use a language must not pay for its import. So a compiler looks in `sys.modules`
    until it has recognised an object of its own.

    Attributes:
        name: Its key in `KNOWN`. Scopes have its version under this name, unless it is part of torch.
        title: What a sentence calls it.
        packages: Their code is left out of fingerprints, because the compiler's version stands for it.
        entry_points: Code that names one of these, or anything in it, uses this compiler. That shows the
            kernels which are only made during a call, where `recognise` cannot find them.
        is_tool: It is no language, and only compiles for others.
        builds_binaries: Its kernels are compiled for a GPU, and need one or an interpreter.
        compiles_for_cpu: The pool has work even if the device is a CPU.
        evaluates_annotations: The annotations of a function that names it are code, as a tensor's sizes are.
        includes_headers: Its code may include the author's C++ files.
        hides_launches: `on_launches` cannot tell whether it has launched anything.
        extra_compile_s: How much longer than a config's timeout a compile may take.
        launch_options: Config parameters that a launch takes, although the kernel's code never names them.
        startup_variables: Prefixes of the environment variables that it reads once, as it is imported.
    """

    name: str
    title: str
    packages: tuple[str, ...] = ()
    entry_points: tuple[str, ...] = ()
    is_tool: bool = False
    builds_binaries: bool = True
    compiles_for_cpu: bool = False
    evaluates_annotations: bool = False
    includes_headers: bool = False
    hides_launches: bool = False
    extra_compile_s: float = 0.0
    launch_options: frozenset[str] = frozenset()
    startup_variables: tuple[str, ...] = ()
    interpreter: Interpreter | None = None

    # For the fingerprint.

    def recognise(self, value: object) -> Recognised | None:
        """Looks inside one of this compiler's objects. Returns None for any other value."""
        return None

    def constant(self, value: object) -> object:
        """The plain value inside one of this compiler's constants. Any other value is returned as it is."""
        return value

    def tools(self, strings: Collection[str]) -> list["Compiler"]:
        """The compilers that this one hands its work to, in code that has these strings."""
        return []

    def attach(self, codes: Iterable[CodeType]) -> None:
        """Is given the functions of each kernel that uses this compiler, before the kernel is looked up."""
        return

    # For the scope.

    def version(self, *, on_cpu: bool) -> str:
        """The name, the version and any setting that changes the output, such as "triton 3.6.0".

        An entry is stale when this changes. It has no comma, and is empty if the compiler is not installed.
        `on_cpu` is false for an interpreter.
        """

    def variables_read(self, names: Collection[str]) -> set[str]:
        """The environment variables that change the results of a function which uses these attributes."""
        return set()

    # For a job's child processes.

    def preload(self, in_background: Callable[[Callable[[], None]], None]) -> None:
        """Does once, before the children are forked, what each would have to. It must not start CUDA."""
        return

    def prepare_child(self) -> None:
        """Does in each child what cannot be done before the fork, such as an import that starts CUDA."""
        return

    def reduce(
        self, value: Any, signature_globals: Mapping[str, Any], *, same_binaries: bool
    ) -> tuple[Any, ...] | None:
        """Tells pickle how to rebuild a recognised object in a child. None leaves that to pickle.

        `signature_globals` are the globals that its function's signature names, which pickle leaves out.
        With `same_binaries`, the copy must compile what the original would, whatever is on disk. It must
        derive its own keys for the cache, and never be told them.
        """
        return None

    def finish_copies(self, copies: Sequence[Any]) -> None:
        """Is given what `reduce` sent, in the child, once all that it refers to has been rebuilt."""
        return

    # For the compile pool.

    def trace(self, trace: Trace) -> AbstractContextManager[None]:
        """Within this block nothing is compiled or launched, and `trace` gains what the cache lacks."""
        return contextlib.nullcontext()

    def before_compiles(self, hook: Callable[[Binary], None]) -> AbstractContextManager[None]:
        """Within this block, `hook` is called before this thread compiles anything. It may raise."""
        return contextlib.nullcontext()

    def without_gpu(self, recipe: Any) -> AbstractContextManager[None]:
        """Within this block of the pool's, code that asks what GPU it is compiled for gets the recipe's."""
        return contextlib.nullcontext()

    def build(self, function: Any, recipe: Any) -> str:
        """Compiles a `Binary` with no GPU context, into the cache that launches read. Returns its key."""
        raise TypeError(f"{self.title} has no binaries to build.")

    def clean_up(self, key: str, pid: int) -> None:
        """Removes what a process left behind when it was killed during a `build`."""
        return

    # For a trial's status, and for recovering from a failed call.

    def diagnose(self, error: BaseException) -> Cause | None:
        """Tells this compiler's own errors, such as COMPILE_ERROR and DOES_NOT_FIT, from all others."""
        return None

    def summarise(self, error: BaseException) -> tuple[BaseException, str] | None:
        """The error behind one of this compiler's, and the text that says most. None for other errors."""
        return None

    def on_launches(self, hook: Callable[[], None]) -> AbstractContextManager[None]:
        """Within this block, `hook` is called whenever this thread may have launched a kernel."""
        return contextlib.nullcontext()
