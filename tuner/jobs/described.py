"""Giving arguments that `inputs` made the dtypes, layouts and flags of a stored scope."""

import json
from collections.abc import Mapping
from typing import Any

import torch

from veritune.tuner.checking.inputs import conform
from veritune.tuner.declare.call import Arguments, Path, label, leaves, map_leaves
from veritune.tuner.scope.layout import Layout


def as_described(made: Arguments, described: Mapping[str, str]) -> Arguments:
    """`made`, with the dtypes, layouts and flags that a scope lists."""

    def model(path: Path, value: Any) -> Any:
        first, *rest = (text := described.get(label(path), "")).split() or [""]
        if text in ("null", "true", "false") or text.startswith('"'):
            return json.loads(text)
        dtype = vars(torch).get(first.removeprefix("torch."))
        if isinstance(dtype, torch.dtype) and isinstance(value, torch.Tensor):
            return Layout.parse(rest).example(value.dim(), dtype)
        return dtype if isinstance(dtype, torch.dtype) and first.startswith("torch.") else value

    models = map_leaves(model, made)
    return conform(made, models, {path: v for path, v in leaves(models) if not isinstance(v, torch.Tensor)})
