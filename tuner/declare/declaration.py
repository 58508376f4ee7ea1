"""A kernel's declaration: the arguments of `tunable`, and what follows from them for a call or a shape."""

import inspect
import itertools
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from importlib.resources.abc import Traversable
from inspect import Parameter
from numbers import Integral
from types import FunctionType, MappingProxyType
from typing import Any

import torch

from veritune.storage.values import Config, Shape, key_of, words
from veritune.storage.wording import listing
from veritune.tuner.declare.buckets import Buckets
from veritune.tuner.declare.call import Arguments, Call, Signature, call_by_name, leaves, parameters_of
from veritune.tuner.declare.errors import DeclarationError, NotANumber
from veritune.tuner.declare.space import Space, frozen_config, plain_value

Function = Callable[..., Any]
# The search for a config that applies tries this many in order, and then samples the rest of the space.
WALK = 200_000


@dataclass(frozen=True)
class Declaration:
    """The arguments of `tunable`, which describes each of them, after `declare` has checked them."""

    name: str
    function: Function
    signature: Signature
    space: Space | Function
    where: Function | None
    default: dict[str, Any] | Function | None
    shape: Function | None
    buckets: Buckets
    inputs: Function | None
    reference: Function | None
    outputs: tuple[str, ...]
    mutates: tuple[str, ...]
    scratch: tuple[str, ...]
    unscoped: tuple[str, ...]
    compare: Function | None
    precision: str | None
    fallback: tuple[str, ...]
    version: str | None
    bundled: Traversable | None
    shape_names: tuple[str, ...] | None  # The sizes that `shape` returns, if its source spells them out.
    # The order of each grid's parameters, if `space` is no function. A child gets this, but not the space.
    orders: dict[frozenset[str], list[str]]

    def run(self, arguments: Arguments, config: Config) -> Any:
        """Launches a config, with no lookup."""
        call = self.signature.unbind(arguments)
        return self.function(*call.args, **call.kwargs, config=self.in_order(config))

    def in_order(self, config: Config) -> Config:
        """A config as the function gets it: in its grid's order, or else by name, wherever it came from.

        Records sort their parameters. Code that makes macros of `config.items()` would compile anew for that.
        """
        names = self.orders.get(frozenset(config)) or sorted(config)
        return MappingProxyType({name: config[name] for name in names})

    @property
    def address(self) -> str | None:
        """Its `module:name` for a command line. None unless it is defined at the top level of a module."""
        module, name = getattr(self.function, "__module__", None), getattr(self.function, "__qualname__", "")
        if module == "__main__":
            module = getattr(sys.modules[module], "__file__", None)
        is_plain = name.isidentifier() and isinstance(inspect.unwrap(self.function), FunctionType)
        return f"{module}:{name}" if module and is_plain else None

    @property
    def is_autotuned(self) -> bool:
        """Whether it comes from `vt.autotune`, so that only its own program can make its arguments."""
        return hasattr(self.function, "is_autotuned")

    @property
    def dead_inputs(self) -> tuple[str, ...]:
        """Those of `mutates` that are not compared, provided that the caller never reads them again."""
        return self.function.dead_inputs if self.is_autotuned else ()  # type: ignore[attr-defined]

    @property
    def written(self) -> frozenset[str]:
        """The parameters whose tensors a launch may write. An autotuned function says that itself."""
        declared = (*self.outputs, *self.mutates, *self.scratch)
        return frozenset(getattr(self.function, "may_write", ()) if self.is_autotuned else declared)

    @property
    def unread(self) -> tuple[str, ...]:
        """The parameters whose contents before a launch mean nothing to it."""
        return (*self.outputs, *self.scratch)

    def sizes_in(self, arguments: Arguments) -> Mapping[str, Any]:
        """A call's sizes as `shape` returns them, unchecked. Under torch.compile, some are symbols."""
        if self.shape is None:
            return _every_size(arguments)
        named = self.signature.prepare(self.shape, arguments, by_name=True)()
        if not isinstance(named, Mapping) or not all(isinstance(name, str) for name in named):
            raise DeclarationError(
                f"{self.name}'s `shape` must return a dict of sizes by name: got {named!r}."
            )
        return named

    def shape_of(self, arguments: Arguments) -> dict[str, Any]:
        """The shape of a call."""
        return self.checked_shape(self.sizes_in(arguments))

    def checked_shape(self, sizes: Mapping[str, Any]) -> dict[str, Any]:
        """Sizes as plain values that can be stored. Raises if a bucket rule names none of them."""
        shape = {name: plain_value(v, f'"{name}" in {self.name}\'s shape') for name, v in sizes.items()}
        self.buckets.check_names(shape, self.name)
        return shape

    def scoped(self, arguments: Arguments) -> Arguments:
        """The arguments that a scope describes. One that holds a tensor is never left out."""
        return {
            name: value
            for name, value in arguments.items()
            if name not in self.unscoped or any(isinstance(leaf, torch.Tensor) for _, leaf in leaves(value))
        }

    def size_parameters(self) -> list[Parameter] | None:
        """The parameters of `inputs` that are sizes. None if it does not name them."""
        parameters = None if self.inputs is None else parameters_of(self.inputs)
        return None if parameters is None else [p for p in parameters if p.name not in ("dtype", "device")]

    def make_arguments(self, sizes: Shape, dtype: torch.dtype, device: torch.device) -> Arguments:
        """Calls `inputs`."""
        assert self.inputs is not None
        try:
            made = call_by_name(self.inputs, {**sizes, "dtype": dtype, "device": device})
        except TypeError as error:
            for name in (p.name for p in self.size_parameters() or () if _is_mistyped(p, sizes.get(p.name))):
                raise NotANumber(
                    f'{self.name} has no call for {words(sizes)}: {name} is "{sizes[name]}", which is not a '
                    "number, and `inputs` raised a TypeError.",
                    name,
                ) from error
            raise
        if isinstance(made, torch.Tensor | tuple | list):
            made = Call(made) if isinstance(made, torch.Tensor) else Call(*made)
        if not isinstance(made, Call):
            kind = type(made).__name__
            raise DeclarationError(f"{self.name}'s `inputs` must return a tuple or a vt.Call, not a {kind}.")
        try:
            return self.signature.bind(made)
        except TypeError as error:
            raise DeclarationError(
                f"{self.name}'s `inputs` made arguments that do not fit it. {error}."
            ) from None

    def applies(self, config: Config, shape: Shape) -> bool:
        """Whether `where` allows a config on a shape."""
        return self.where is None or bool(self._call("where", self.where, config, shape))

    def space_for(self, shape: Shape, device: object) -> Space:
        """The configs that apply to a shape on a device."""
        space = self.space
        if not isinstance(space, Space):
            space = Space.parse(self._call("space", space, shape, device), f"{self.name}'s space")
        return space if self.where is None else space.where(lambda config: self.applies(config, shape))

    def untuned(self, shape: Shape, device: object) -> Iterator[Config]:
        """The configs to try when there is no winner: the default, then each config that applies."""
        default = self._call("default", self.default, shape) if callable(self.default) else self.default
        skip = None
        if default is not None:
            config = frozen_config(default, f"{self.name}'s default")
            skip = key_of(config)
            if self.applies(config, shape):
                yield config
        yield from (config for config in _walk(self.space_for(shape, device)) if key_of(config) != skip)

    def _call(self, argument: str, function: Function, *given: Any) -> Any:
        """Calls one of the author's functions, and explains a misspelt size or parameter."""
        try:
            return function(*given)
        except KeyError as error:
            names = [name for each in given if isinstance(each, Mapping) for name in each]
            raise DeclarationError(
                f"{self.name}'s {argument} reads {error}, but is given only {listing(names)}."
            ) from error


def _is_mistyped(size: Parameter, value: object) -> bool:
    """Whether a value is text, for a size that is annotated as a number, or that nothing says is text."""
    if not isinstance(value, str):
        return False
    if size.annotation is Parameter.empty:
        return value[:1].isdigit() and not isinstance(size.default, str)
    return size.annotation in (int, float, "int", "float")


def _walk(space: Space) -> Iterator[Config]:
    if space.bound <= WALK:
        yield from space
        return
    yield from (config for config in itertools.islice(Space(space.grids), WALK) if config in space)
    yield from space.sample(1000, random.Random(0), WALK)


def _every_size(arguments: Arguments) -> dict[str, Any]:
    """The shape of a kernel that declares none: every int, and each axis of every tensor, such as `x_0`."""
    shape: dict[str, Any] = {}
    for path, value in leaves(arguments):
        name = "_".join(map(str, path))
        if isinstance(value, torch.Tensor):
            shape.update({f"{name}_{axis}": size for axis, size in enumerate(value.shape)})
        elif isinstance(value, Integral) and not isinstance(value, bool):
            shape[name] = int(value)
        elif isinstance(value, torch.SymInt):
            shape[name] = value
    return shape
