"""Saying what a config lacks, once a kernel has asked for a parameter that is not there."""

from veritune.storage.values import Config, Shape
from veritune.tuner.declare.declaration import Declaration
from veritune.tuner.declare.space import Grid


def lacking(
    declaration: Declaration, config: Config, asked: object, shape: Shape, device: object
) -> list[str]:
    """By the part of the space that is most like the config. Empty if `asked` is no parameter at all."""

    def likeness(grid: Grid) -> tuple[int, int, int]:
        # A word, such as an algorithm's name, says more than a number of which parameters belong.
        agreeing = [value for name, value in config.items() if value in grid.get(name, ())]
        return sum(isinstance(value, str) for value in agreeing), len(grid.keys() & config.keys()), -len(grid)

    grids = [grid for grid in declaration.space_for(shape, device).grids if asked in grid]
    if asked in config or not grids:
        return []
    return [name for name in max(grids, key=likeness) if name not in config]
