"""A warm-up batch, of zeros or another constant, on which nearly any config gives the right answer."""

import torch

from veritune.tuner.checking.answers import Answer
from veritune.tuner.checking.copies import bits_of, copy_arguments, without_repeats
from veritune.tuner.checking.inputs import is_constant, read_by_kernel
from veritune.tuner.declare.declaration import Declaration
from veritune.tuner.declare.signature import Arguments
from veritune.tuner.scope.layout import Layout


def is_dull(arguments: Arguments, declaration: Declaration, answer: Answer) -> bool:
    """Whether constant inputs make every row of the answer the same. A mask beside real data does not."""
    parts = (part.squeeze() for part in answer.parts().values() if isinstance(part, torch.Tensor))
    rows = (bits_of(part) for part in parts if part.numel() > 1)
    return bool(_constants(arguments, declaration)) and all(bool((each == each[0]).all()) for each in rows)


def enlivened(arguments: Arguments, declaration: Declaration, turn: int) -> Arguments:
    """With differing values in each constant input. Zeros and NaN become zeros and ones."""
    copies = copy_arguments(arguments)
    for number, tensor in enumerate(_constants(copies, declaration)):
        generator = torch.Generator(tensor.device).manual_seed(1000 * turn + number)
        noise = torch.empty_like(tensor, dtype=torch.bfloat16).uniform_(0.5, 1, generator=generator)
        value = float(tensor[(0,) * tensor.dim()])
        tensor.copy_(noise.mul_(value) if abs(value) > 0 else noise.lt_(0.75))
    return copies


def _constants(arguments: Arguments, declaration: Declaration) -> list[torch.Tensor]:
    """Not those that are updated in place: an accumulator may have to start as it is."""
    inputs = {name: value for name, value in arguments.items() if name not in declaration.mutates}
    views = (without_repeats(tensor.detach()) for tensor in read_by_kernel(inputs, declaration))
    floats = (view for view in views if view.is_floating_point() and view.numel() > 1)
    return [view for view in floats if Layout.of(view).density != "overlapping" and is_constant(view)]
