"""Whether a call that failed half way may run again with another config."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from veritune.tuner import compilers
from veritune.tuner.declare.call import Call, tensors_in
from veritune.tuner.declare.declaration import Declaration


@dataclass
class Rerun:
    is_safe: bool


@contextlib.contextmanager
def watching(declaration: Declaration, call: Call, is_needed: bool) -> Iterator[Rerun]:
    """A kernel that updates an argument in place must not do so twice."""
    rerun = Rerun(not declaration.mutates)
    if rerun.is_safe or not is_needed:
        yield rerun
        return
    arguments = declaration.signature.bind(call)
    tensors = tensors_in([arguments[name] for name in declaration.mutates])
    # The interpreter runs the lines above a fault before it finds it.
    saved = [tensor.detach().clone() for tensor in tensors] if compilers.active_interpreter() else None
    versions = _versions(tensors)
    launches: list[None] = []
    with contextlib.ExitStack() as hooks:
        for compiler in compilers.KNOWN.values():
            hooks.enter_context(compiler.on_launches(lambda: launches.append(None)))
        try:
            yield rerun
        except Exception as error:
            if saved is not None and compilers.did_not_compile(error):
                for tensor, values in zip(tensors, saved, strict=True):
                    tensor.data.copy_(values)
            is_untouched = not launches and versions is not None and versions == _versions(tensors)
            rerun.is_safe = saved is not None or is_untouched
            raise


def _versions(tensors: list[torch.Tensor]) -> list[int] | None:
    """How often torch has written to each; None in inference mode, which does not count."""
    return None if any(tensor.is_inference() for tensor in tensors) else [each._version for each in tensors]
