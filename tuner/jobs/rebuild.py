"""Making real arguments again from what a database holds: a miss's sketch of its call, or an entry's scope.

Anyone may have written those records, so nothing in them is taken for code.
"""

import contextlib
import enum
import json
from collections.abc import Iterator, Mapping
from typing import Any, cast

import torch

from veritune.storage.errors import InputError
from veritune.storage.values import Shape
from veritune.tuner.checking.copies import as_dtype, dense_tensors, is_float, map_tensors
from veritune.tuner.checking.inputs import conform
from veritune.tuner.compilers import one_line
from veritune.tuner.declare.call import Arguments, Call, Path, children, label, leaves, map_leaves
from veritune.tuner.declare.declaration import Declaration
from veritune.tuner.declare.errors import NotApplicable
from veritune.tuner.declare.sizes import sizes_among
from veritune.tuner.scope import modes
from veritune.tuner.scope.arguments import Layout
from veritune.tuner.scope.conditions import with_attributes
from veritune.tuner.scope.devices import free_memory
from veritune.tuner.scope.overlaps import with_overlaps
from veritune.tuner.scope.tensors import inner_tensors

_NO_MODEL = object()  # `inputs` and the defaults have no value for an argument.
_COPIES = 4  # A job holds several copies of the arguments.


def rebuild(
    declaration: Declaration,
    spec: Mapping[str, Any] | None,
    shape: Shape,
    dtype: str | None,
    device: torch.device,
    described: Mapping[str, str] | None = None,
) -> Call:
    """The call that `call_spec` described. Tensors' contents, and objects, come from `inputs` or defaults.

    Its overlaps, its objects' attributes and its modes are those in `described`, its scope's `arguments`.

    Data may be random. Other integers may be indices, offsets or lengths, and only `inputs` can make those.
    """
    if spec is None:
        raise InputError("its arguments were too many to record")
    try:
        needed = sum(_bytes(each) for each in sketches_in(*spec.values()) if each.get("is") == "tensor")
        if needed * _COPIES > free_memory(device):
            raise InputError(f"its tensors take {needed / 2**30:.1f} GiB, too much to tune on here")
        models = {p.name: p.default for p in declaration.signature.parameters if p.default is not p.empty}
        if declaration.inputs is not None:
            sizes = {**sizes_among(spec, declaration.inputs), **shape}
            with contextlib.suppress(Exception):  # It need not make every call that the kernel takes.
                models |= declaration.make_arguments(sizes, _dtype(dtype or "float32"), device)
        names = declaration.signature.names
        arguments = {name: _value(spec[name], models.get(name, _NO_MODEL), name, device) for name in names}
        if made_up := _made_up_integers(declaration, arguments, models):
            if not (models.keys() >= set(names) and set(made_up) <= {p for p, _ in dense_tensors(models)}):
                raise InputError(
                    f'"{label(made_up[0])}" may hold indices, offsets or lengths, and made-up ones would '
                    "check nothing. Give the kernel `inputs` that make it, or tune it on real arguments"
                )
            # `inputs` makes them for tensors of other sizes, so its whole call takes the record's place.
            flags = {path: v for path, v in leaves(arguments) if v is None or isinstance(v, bool | str)}
            arguments = conform({name: models[name] for name in names}, arguments, flags)
        arguments = with_overlaps(with_attributes(arguments, described or {}), described or {})
        return modes.CallInModes(declaration.signature.unbind(arguments), modes.among(described or {}))
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, RuntimeError, OverflowError) as error:
        raise InputError(f"its arguments do not fit the kernel as it is now: {one_line(error)}") from None


def sketches_in(*values: Any) -> Iterator[Any]:
    """The sketches among some values of a `call_spec`, and those nested in them. A plain value has none."""
    for sketch in values:
        if isinstance(sketch, Mapping):
            yield sketch
            parts = sketch.get("parts", [])
            yield from sketches_in(*(parts.values() if isinstance(parts, Mapping) else parts))


def _made_up_integers(declaration: Declaration, arguments: Arguments, models: Arguments) -> list[Path]:
    """The integer tensors that the kernel reads, and that `inputs` gave no values. Bytes are data."""
    modelled = dict(dense_tensors(models))
    return [
        path
        for path, tensor in dense_tensors(arguments)
        if not (is_float(tensor) or tensor.itemsize == 1 or path[0] in declaration.unread)
        and tensor.numel() not in (0, modelled[path].numel() if path in modelled else 0)
    ]


def _value(sketch: Any, model: Any, name: str, device: torch.device) -> Any:
    if not isinstance(sketch, Mapping):
        return sketch
    kind, models = sketch["is"], children(model) or {}
    if kind == "tensor":
        tensor = _tensor(sketch, model, name, torch.device("cpu") if sketch["device"] == "cpu" else device)
        return map_tensors(tensor, lambda each: each, ()).requires_grad_(sketch.get("requires_grad") is True)
    if kind in ("list", "tuple"):
        parts = [
            _value(part, models.get(i, _NO_MODEL), name, device) for i, part in enumerate(sketch["parts"])
        ]
        return parts if kind == "list" else tuple(parts)
    if kind == "dict":
        return {
            key: _value(part, models.get(key, _NO_MODEL), name, device)
            for key, part in sketch["parts"].items()
        }
    if kind == "float":
        return float(sketch["name"])
    if kind == "dtype":
        return _dtype(sketch["name"])
    if kind == "device":
        return torch.device("cpu") if sketch["name"] == "cpu" else device
    if kind == "enum" and isinstance(model, enum.Enum):
        return type(model)[sketch["name"]]
    if model is _NO_MODEL or sketch.get("name") != getattr(model, "__name__", type(model).__name__):
        raise InputError(
            f'"{name}" is a {sketch.get("name", "special tensor")}, which `inputs` does not make'
        )

    def leaf(path: tuple[Any, ...], value: Any) -> Any:
        part = sketch
        for key in path:
            part = part["parts"][key if isinstance(part["parts"], list) else str(key)]
        return _value(part, value, name, device) if path else value

    return map_leaves(leaf, model)


def _tensor(sketch: Mapping[str, Any], model: Any, name: str, device: torch.device) -> torch.Tensor:
    dtype, sizes, strides = _dtype(sketch["dtype"]), sketch["sizes"], sketch["strides"]
    if "class" in sketch and sketch["class"] == type(model).__name__ and inner_tensors(model):
        return cast(torch.Tensor, model)
    if "class" in sketch:
        raise InputError(f'"{name}" is a {sketch["class"]}, which `inputs` does not make')
    # It gets an offset and a misalignment as it had them, but not the whole buffer that it was cut from.
    misalignment = sketch["misalignment"] % 16 // dtype.itemsize
    offset = misalignment + (16 if sketch["offset"] > misalignment else 0)
    length = offset + _bytes(sketch) // dtype.itemsize
    has_floats = dtype.is_floating_point or dtype.is_complex
    high = 2 if dtype is torch.bool else 256
    memory = (
        torch.randn(length, device=device) if has_floats else torch.randint(high, (length,), device=device)
    )
    memory = as_dtype(memory, dtype)  # As e8m0, these are scales near 1, and none is NaN.
    view = memory.as_strided(sizes, strides, offset)
    if isinstance(model, torch.Tensor) and model.numel() == view.numel():
        # A broadcast axis has one element in memory, which torch refuses to write twice.
        once = tuple(slice(None if stride else 1) for stride in strides)
        view[once].copy_(as_dtype(model.detach().reshape(sizes)[once], dtype))
    return view


def _bytes(tensor: Mapping[str, Any]) -> int:
    sizes, strides = tensor["sizes"], tensor["strides"]
    if not all(type(number) is int and number >= 0 for number in (*sizes, *strides)):
        raise ValueError("a size or a stride is not a whole number")
    extent = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(sizes, strides, strict=True))
    return int(extent * _dtype(tensor["dtype"]).itemsize)


def _dtype(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise ValueError(f"there is no dtype {name}")
    return dtype


def as_described(made: Arguments, described: Mapping[str, str]) -> Arguments:
    """Gives arguments that `inputs` made the dtypes, layouts, flags, attributes and overlaps of a scope.

    Raises NotApplicable if a tensor has too few axes for its layout.
    """

    def model(path: Path, value: Any) -> Any:
        first, *rest = (text := described.get(label(path), "")).split() or [""]
        if text in ("null", "true", "false") or text.startswith('"'):
            return json.loads(text)
        dtype = vars(torch).get(first.removeprefix("torch."))
        if isinstance(dtype, torch.dtype) and isinstance(value, torch.Tensor):
            if len((layout := Layout.parse(rest)).order) > value.dim():
                raise NotApplicable(
                    f'"{label(path)}" was tuned with {len(layout.order)} axes, in the order {layout.order}, '
                    f"and `inputs` makes it with {value.dim()}"
                )
            return layout.example(value.dim(), dtype)
        return dtype if isinstance(dtype, torch.dtype) and first.startswith("torch.") else value

    models = map_leaves(model, made)
    flags = {path: value for path, value in leaves(models) if not isinstance(value, torch.Tensor)}
    return with_overlaps(with_attributes(conform(made, models, flags), described), described)
