"""What a config can change of its inputs without a write to a tensor's memory, which the arena would see."""

import numpy as np

from veritune.tuner.checking.copies import placement
from veritune.tuner.checking.evidence import Mismatch
from veritune.tuner.declare.call import label, leaves
from veritune.tuner.declare.declaration import Declaration
from veritune.tuner.declare.signature import Arguments


class Outlines:
    """Made before a run: each input tensor's sizes, strides and address, and each NumPy array's contents."""

    def __init__(self, declaration: Declaration, arguments: Arguments) -> None:
        written = (*declaration.outputs, *declaration.mutates, *declaration.scratch)
        self._inputs = {name: value for name, value in arguments.items() if name not in written}
        aliases = {id(leaf) for _, leaf in leaves([arguments[name] for name in written])}
        found = (
            (path, leaf, _outline(leaf)) for path, leaf in leaves(self._inputs) if id(leaf) not in aliases
        )
        self._before = [(path, leaf, outline) for path, leaf, outline in found if outline]

    def check(self) -> None:
        after = dict(leaves(self._inputs))
        for path, leaf, outline in self._before:
            # An object may replace a tensor of its own, as when it grows a table.
            now = after.get(path) if isinstance(self._inputs[path[0]], dict | list) else leaf
            if _outline(now) != outline:
                raise Mismatch(
                    f'it changes argument "{label(path)}", which is not in outputs, mutates or scratch,',
                    "the array differs" if isinstance(leaf, np.ndarray) else "it is reshaped or replaced",
                )


def _outline(value: object) -> tuple[object, ...] | None:
    return (value.shape, value.tobytes()) if isinstance(value, np.ndarray) else placement(value)
