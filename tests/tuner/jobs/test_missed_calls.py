"""The calls that missed are made again from their records."""

import enum
from dataclasses import dataclass

import pytest
import torch
from programs import wait_for
from serving import DECLARED, scaling

import veritune as vt
from veritune.storage.misses import highest
from veritune.tuner.jobs.rebuild import rebuild
from veritune.tuner.lookup.serving import flush_misses

pytestmark = pytest.mark.filterwarnings("ignore::veritune.MissWarning")
X, CPU = torch.ones(16, 64), torch.device("cpu")


class Mode(enum.Enum):
    USUAL, OTHER = 1, 2


@dataclass
class Held:
    weight: torch.Tensor
    scale: float


def inputs(rows, cols, dtype, device):
    return torch.randn(rows, cols, dtype=dtype), torch.arange(rows), Held(torch.ones(cols), 1.0)


@vt.tunable(**DECLARED | {"inputs": inputs})
def gather(x, at, held, bias=None, mode=Mode.USUAL, act=torch.relu, *, config, **more):
    pass


def recorded(db, kernel, *args, **kwargs):
    kernel(*args, **kwargs)
    flush_misses()
    [miss] = db.miss_records()
    return miss


@pytest.mark.parametrize(
    "x",
    [X.T, torch.ones(40, 200)[3:19, 1:129:2], X[0].expand(16, 64), X.bfloat16()[:0], X[0].unfold(0, 8, 1)],
    ids=["transposed", "a window", "broadcast", "empty", "overlapping"],
)
def test_layouts_flags_and_other_arguments_come_back(db, x):
    more = {"dims": (0, [1]), "floor": -torch.inf, "to": torch.int8, "name": "a", "causal": True, "on": CPU}
    call = vt.Call(x, torch.zeros(len(x), dtype=torch.int32), Held(X[0].half(), 0.5), X, Mode.OTHER, **more)
    miss = recorded(db, gather, *call.args, **call.kwargs)
    again = rebuild(gather.declaration, miss.call, miss.shape, miss.scope.dtype, CPU)
    assert gather.query(again).scope == gather.query(call).scope
    assert (again.args[0].shape, again.args[0].stride(), again.kwargs) == (x.shape, x.stride(), more)
    assert (again.args[1].tolist(), again.args[2].scale) == (list(range(len(x))), 0.5)


def test_a_function_is_never_found_by_its_name(db):
    miss = recorded(db, gather, X, X, None, act=torch.sin)
    with pytest.raises(vt.InputError, match='"act" is a sin, which `inputs` does not make'):
        rebuild(gather.declaration, miss.call, miss.shape, miss.scope.dtype, CPU)


@pytest.mark.parametrize(
    ("change", "error"),
    [({"strides": [2**50, 1]}, "too much"), ({"dtype": "load"}, "no dtype"), ({"sizes": [-1, "a"]}, "whole")],
)
def test_a_record_that_makes_no_sense_is_refused(db, change, error):
    miss = recorded(db, kernel := scaling(), X)
    with pytest.raises(vt.InputError, match=error):
        rebuild(kernel.declaration, {"x": miss.call["x"] | change}, miss.shape, miss.scope.dtype, CPU)


@pytest.mark.slow
def test_misses_are_written_while_the_program_runs_unless_it_opts_out(db, monkeypatch):
    scaling()(X)
    monkeypatch.setenv("VERITUNE_RECORD_MISSES", "0")
    scaling(name="private")(X)
    wait_for(db.miss_records)
    assert [miss.scope.kernel for miss in db.miss_records()] == ["scaled"]


def test_a_frequent_miss_is_recorded_however_many_rare_ones_came_first(db, monkeypatch):
    monkeypatch.setattr("veritune.tuner.lookup.misses._BUCKETS", 3)
    kernel = scaling(buckets=None)
    for rows in [*range(1, 20), *[50] * 7, *range(20, 30)]:
        kernel(torch.ones(rows, 64))
    flush_misses()
    counts = {miss.shape["rows"]: miss.count for miss in highest(db.miss_records())}
    assert counts == {1: 1, 2: 1, 3: 1, 50: 7}


def test_offsets_come_from_inputs_or_the_miss_is_left(db):
    def segments(x, ends, codes, *, config):
        pass

    def made(rows):
        return torch.randn(rows), torch.tensor([1, rows]), torch.zeros(3, dtype=torch.uint8)

    declared = {"space": {"a": [1]}, "shape": lambda x: {"rows": len(x)}}
    bare = vt.tunable(**declared)(segments)
    miss = recorded(db, bare, torch.ones(100), torch.tensor([5, 60, 100]), torch.ones(99, dtype=torch.uint8))
    with pytest.raises(vt.InputError, match=r'"ends" may hold indices.*`inputs`'):
        rebuild(bare.declaration, miss.call, miss.shape, miss.scope.dtype, CPU)
    kernel = vt.tunable(**declared, inputs=made)(segments)
    assert rebuild(kernel.declaration, miss.call, miss.shape, "float32", CPU).args[1].tolist() == [1, 100]
    bytes_alone = miss.call | {"ends": None}
    assert rebuild(bare.declaration, bytes_alone, miss.shape, "float32", CPU).args[2].max() > 127
