"""Checking the arguments of `tunable`, so that a mistake shows on import and not in the middle of a job."""

import os
import zipfile
from collections.abc import Iterable, Sequence
from importlib.resources.abc import Traversable
from inspect import Parameter
from pathlib import Path
from typing import Any

from veritune.storage.stores.urls import JSON_SUFFIXES
from veritune.storage.wording import listing, suggestion
from veritune.tuner.declare.buckets import Buckets
from veritune.tuner.declare.call import Signature, parameters_of, required_names
from veritune.tuner.declare.declaration import Declaration, Function
from veritune.tuner.declare.errors import DeclarationError
from veritune.tuner.declare.space import Space, frozen_config

_FUNCTIONS = ("where", "shape", "inputs", "reference", "compare")
_ROLES = ("outputs", "mutates", "scratch")
_PARAMETERS = {
    "space": ("shape", "device"),
    "where": ("config", "shape"),
    "default": ("shape",),
    "compare": ("got", "expected", "args"),
}


def declare(
    function: Function, given: dict[str, Any], shape_names: tuple[str, ...] | None = None
) -> Declaration:
    """Makes a declaration from the keyword arguments that `tunable` was `given`."""
    name = getattr(function, "__name__", None) if given["name"] is None else given["name"]
    if not isinstance(name, str) or not name.strip() or name == "<lambda>":
        raise DeclarationError(f"A kernel's name must be text, not {name!r}. Pass name= to tunable.")
    signature = Signature(function, name)
    check_types(name, given)
    _check_arities(name, given)

    space, default = given["space"], given["default"]
    if not (default is None or callable(default)):
        default = dict(frozen_config(default, f"{name}'s default"))
    roles: dict[str, Any] = {r: names_among(given[r], signature.names, f"{name}'s {r}") for r in _ROLES}
    written = [argument for names in roles.values() for argument in names]
    if twice := [argument for argument in signature.names if written.count(argument) > 1]:
        raise DeclarationError(f'{name} has "{twice[0]}" in more than one of {listing(_ROLES)}.')

    space = space if callable(space) else Space.parse(space, f"{name}'s space")
    declaration = Declaration(
        name=name,
        function=function,
        signature=signature,
        space=space,
        orders={} if callable(space) else {frozenset(grid): list(grid) for grid in reversed(space.grids)},
        default=default,
        buckets=Buckets.parse(given["buckets"], name),
        unscoped=names_among(given["unscoped"], signature.names, f"{name}'s unscoped"),
        precision=given["precision"],
        fallback=names_among(given["fallback"], ("nearest", "borrowed"), f"{name}'s fallback"),
        version=None if given["version"] is None else str(given["version"]),
        bundled=_bundle_file(given["bundled"], name),
        shape_names=shape_names,
        **{argument: given[argument] for argument in _FUNCTIONS},
        **roles,
    )
    _check_parameters(declaration)
    return declaration


def check_size_names(declaration: Declaration) -> None:
    """Checks that `shape`, `buckets` and `inputs` agree on the sizes, as far as that shows before a call."""
    sizes, taken = declaration.shape_names, declaration.size_parameters()
    if declaration.shape is None:
        arguments = declaration.signature.names
        for name in declaration.buckets.named:
            if not any(f"{name}_".startswith(f"{argument}_") for argument in arguments):
                raise DeclarationError(
                    f'{declaration.name} has a bucket rule for "{name}", but no such size. With no `shape`, '
                    f"sizes are named after arguments, as {arguments[0] if arguments else 'x'}_0 is."
                )
    if sizes is None:
        if taken is not None and not any(declaration.buckets.is_exact(n) for n in declaration.buckets.named):
            declaration.buckets.check_names((p.name for p in taken), declaration.name)
        return
    declaration.buckets.check_names(sizes, declaration.name)
    for parameter in taken or ():
        if parameter.name not in sizes and parameter.default is Parameter.empty:
            raise DeclarationError(
                f'{declaration.name}\'s `inputs` takes "{parameter.name}", but it has no such size. '
                f"Its sizes are {listing(sizes)}."
            )


def check_types(name: str, given: dict[str, Any]) -> None:
    """Checks the functions and the precision among the arguments of `tunable` or `autotune`."""
    for argument in _FUNCTIONS:
        if not (given.get(argument) is None or callable(given[argument])):
            raise DeclarationError(f"{name}'s {argument} must be a function, not {given[argument]!r}.")
    if given["precision"] not in (None, "tf32"):
        raise DeclarationError(f'{name}\'s precision is {given["precision"]!r}. Use "tf32", or leave it out.')


def _check_arities(name: str, given: dict[str, Any]) -> None:
    for argument, takes in _PARAMETERS.items():
        parameters = parameters_of(given[argument]) if callable(given[argument]) else None
        if parameters is not None:
            required = sum(parameter.default is Parameter.empty for parameter in parameters)
            positional = sum(parameter.kind is not Parameter.KEYWORD_ONLY for parameter in parameters)
            if not required <= len(takes) <= positional:
                raise DeclarationError(f"{name}'s {argument} must be a function of ({', '.join(takes)}).")


def _check_parameters(declaration: Declaration) -> None:
    """Checks that the kernel has the arguments that `shape` and `reference` require."""
    kernel, names = declaration.name, declaration.signature.names
    if unknown := [name for name in required_names(declaration.shape) if name not in names]:
        raise DeclarationError(
            f'{kernel}\'s `shape` takes "{unknown[0]}", but the kernel has no such argument. '
            f"Its arguments are {listing(names)}."
        )
    required = required_names(declaration.reference)
    if len(required) > len(names) and not declaration.signature.is_variadic:
        raise DeclarationError(
            f"{kernel}'s reference takes {listing(required)}, "
            f"but the kernel's arguments are {listing(names)}."
        )


def _bundle_file(file: object, kernel: str) -> Traversable | None:
    """The file need not exist yet: a bundle is made by tuning the kernel that names it."""
    if isinstance(file, zipfile.Path) and file.root.filename:
        file = str(file)  # An open archive could not be sent to a job's child.
    if isinstance(file, str | os.PathLike) and "://" not in os.fspath(file):
        file = Path(os.path.expanduser(file)).absolute()
    if file is None or (isinstance(file, Traversable) and file.name.lower().endswith(JSON_SUFFIXES)):
        return file
    raise DeclarationError(
        f"{kernel}'s `bundled` must be a .json or .json.gz file that `veritune export` wrote. "
        "Give its path, or a file from importlib.resources."
    )


def names_among(chosen: object, known: Sequence[str], what: str) -> tuple[str, ...]:
    """One name, several or None, as a tuple. Raises if one is not `known`."""
    if chosen is None:
        return ()
    names = tuple(chosen) if isinstance(chosen, Iterable) and not isinstance(chosen, str) else (chosen,)
    for name in names:
        if name not in known:
            hint = suggestion(str(name), known)
            raise DeclarationError(f'{what} names "{name}", which is not among {listing(known)}.{hint}')
    return tuple(dict.fromkeys(map(str, names)))
