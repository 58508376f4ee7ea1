"""Arguments and results that are coded floats or tensor subclasses."""

import threading

import pytest
import torch
from subclasses import Opaque, Quantised, Weight, quantised

import veritune as vt
from veritune.tuner.checking.case import Case
from veritune.tuner.checking.guards import POISONS
from veritune.tuner.checking.inputs import conform, vary_values
from veritune.tuner.checking.mismatch import Mismatch
from veritune.tuner.processes import pickling

E8M0, FP4 = torch.float8_e8m0fnu, torch.float4_e2m1fn_x2


def check(run, reference, x, **declared):
    """Checks `run` as a job would: on arguments that were sent to a child, and on other values."""
    kernel = vt.tunable(space={"a": [0]}, reference=reference, name="k", **declared)(lambda x, config: run(x))
    arguments = pickling.unpack(pickling.pack({"x": x}))
    for each in (arguments, vary_values(arguments, kernel.declaration, 1)):
        case = Case(kernel.declaration, each)
        for poison in POISONS:
            case.check({}, poison)


def coded(dtype, *codes):
    return torch.tensor(codes, dtype=torch.uint8).view(dtype)


@pytest.mark.parametrize("dtype", [E8M0, FP4])
def test_coded_floats_are_read_written_and_guarded(dtype):
    x = coded(dtype, 127, 3, 255, 130, 18)

    def flip(x):
        return x.view(torch.uint8).flip(0).view(dtype)

    def fill(x, count=5):
        x.view(torch.uint8)[:count] = 7

    check(flip, flip, x)
    check(fill, fill, x, outputs="x")
    with pytest.raises(Mismatch, match='argument "x" differs'):
        check(lambda x: fill(x, 4), fill, x, outputs="x")
    with pytest.raises(Mismatch, match='it changes argument "x"'):
        check(lambda x: (flip(x), fill(x))[0], flip, x)


@pytest.mark.parametrize(
    ("dtype", "code", "evidence"),
    [(E8M0, 128, "got 2, expected 1"), (FP4, 0x6F, "got -4, expected -6|got 4, ")],
)
def test_a_coded_float_that_is_one_step_off_is_wrong(dtype, code, evidence):
    with pytest.raises(Mismatch, match=evidence):
        check(lambda _: coded(dtype, 255, code), lambda _: coded(dtype, 255, 127), torch.ones(1))


def test_the_two_zeros_of_fp4_are_equal():
    check(lambda _: coded(FP4, 0x80), lambda _: coded(FP4, 0x08), torch.ones(1))


def test_scales_do_not_loosen_the_tolerance_of_other_outputs():
    def scaled(pair, by=1.0):
        return pair[0] * pair[1].double() * by

    pair = torch.randn(3, dtype=torch.float64), coded(E8M0, 126, 127, 128)
    check(lambda pair: scaled(pair, 1 + 1e-14), scaled, pair)
    with pytest.raises(Mismatch):
        check(lambda pair: scaled(pair, 1.001), scaled, pair)


WRAPPERS = {
    "flattened": lambda: quantised(8),
    "opaque": lambda: quantised(8, Opaque),
    "nested": lambda: Quantised(quantised(8), torch.rand(8)),
}


@pytest.mark.parametrize("make", WRAPPERS.values(), ids=WRAPPERS)
def test_the_tensors_inside_a_wrapper_are_guarded_and_compared(make):
    def halved(x, by=2.0):
        return type(x)(x.codes, x.scale / by)

    check(lambda x: x.dense() * (1 + 1e-7), lambda x: x + 0, make())
    check(lambda x: halved(x, 2.0000002), halved, make())
    with pytest.raises(Mismatch, match=r"output 0\['scale'\] differs"):
        check(lambda x: halved(x, 2.1), halved, make())
    with pytest.raises(Mismatch, match="does not return output 0"):
        check(lambda x: halved(x).dense(), halved, make())
    with pytest.raises(Mismatch, match=r"""changes argument "x\['scale'\]\""""):
        check(lambda x: (x.dense(), x.scale.zero_())[0], Opaque.dense, make())


def test_a_wrapper_may_be_updated_in_place():
    def double(x):
        x.scale.mul_(2)
        return x

    check(double, double, quantised(8), mutates="x")
    with pytest.raises(Mismatch, match="scale"):
        check(lambda x: x, double, quantised(8), mutates="x")


def test_a_subclass_keeps_its_class_and_attributes_also_at_other_shapes():
    def run(x):
        assert type(x) is Weight
        return x * x.gain + x.bias

    weight = Weight(torch.randn(8))
    weight.gain, weight.bias, weight.lock, weight.itself = 3, torch.ones(1), threading.Lock(), weight
    check(run, run, weight)
    other = conform({"x": torch.zeros(2)}, {"x": weight}, {})
    assert run(other["x"]).tolist() == [1, 1]
