"""The built-in comparison, on results that are right in other ways and results that are subtly wrong."""

import pytest
import torch

import veritune as vt
from veritune.tuner.checking import comparison
from veritune.tuner.checking.case import Case
from veritune.tuner.checking.guards import POISONS

F16, BF16, F32, F64, FP8 = torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.float8_e4m3fn


def check(run, reference, *args, **declared):
    kernel = vt.tunable(space={"a": [0]}, reference=reference, name="k", **declared)(
        lambda *args, config: run(*args)
    )
    case = Case(kernel.declaration, {"args": args})
    for poison in POISONS:
        case.check({}, poison)


def randn(*shape, dtype=F32):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)), dtype=F64).to(dtype)


def in_chunks(x, chunks, dtype):
    total = torch.zeros(x.shape[0], dtype=dtype)
    for chunk in x.chunk(chunks, -1):
        total += chunk.to(torch.promote_types(dtype, F32)).sum(-1).to(dtype)
    return total.to(x.dtype)


def row_sum(x):
    return x.sum(-1)


def split_k(a, b):
    return sum(p.float() @ q.float() for p, q in zip(a.chunk(16, 1), b.chunk(16, 0), strict=True)).to(a.dtype)


def tf32(x):
    return (x.view(torch.int32) & -(1 << 13)).view(F32)


def softmax_by_parts(x):
    weights = (x.float() - x.float().amax(-1, keepdim=True)).exp()
    return (weights * weights.flip(-1).sum(-1, keepdim=True).reciprocal()).to(x.dtype)


def norm(x):
    wide = x.float()
    return (wide * wide.square().mean(-1, keepdim=True).rsqrt()).to(x.dtype)


def masked(x):
    return x.masked_fill(torch.ones_like(x).triu(1) > 0, -1e9)


def changed(tensor, at, by):
    tensor.view(-1)[at] += by
    return tensor


SPECIAL = torch.tensor([1.0, 0.0, -1.0, float("inf"), float("nan"), 3.0])
RIGHT = {
    **{
        f"another order of summation in {d}": (
            lambda x: in_chunks(x, 64, torch.promote_types(x.dtype, F32)),
            row_sum,
            randn(64, 8192, dtype=d),
        )
        for d in (F16, BF16, F32, F64)
    },
    "split-K over 32768": (
        split_k,
        lambda a, b: (a.float() @ b.float()).half(),
        randn(16, 32768, dtype=F16),
        randn(32768, 24, dtype=F16),
    ),
    "atomics in any order": (
        lambda x: torch.zeros(8).index_add_(0, (p := torch.randperm(x.numel())) % 8, x[p]),
        lambda x: x.view(-1, 8).sum(0),
        randn(16384),
    ),
    "a softmax by other steps": (softmax_by_parts, lambda x: x.softmax(-1), randn(32, 1000, dtype=BF16) * 4),
    "a reference with casts of its own": (
        lambda x: (x.double() / x.double().square().mean(-1, keepdim=True).sqrt()).to(x.dtype),
        norm,
        randn(32, 999),
    ),
    "more precise than its reference": (
        lambda x: x.double().sum(-1).to(BF16),
        lambda x: in_chunks(x, 64, BF16),
        randn(64, 4096, dtype=BF16),
    ),
    "NaN and infinity where the reference has them": (lambda x: x.double().log().float(), torch.log, SPECIAL),
    "fp8 rounded from another sum": (
        lambda x: in_chunks(x, 7, F32).to(FP8),
        lambda x: x.sum(-1).to(FP8),
        randn(4096, 70),
    ),
    "a reference that reads bits": (
        lambda x: tf32(x).flip(-1).sum(-1),
        lambda x: tf32(x).sum(-1),
        randn(64, 512),
    ),
    "nested results": (
        lambda x: [x + 0, {"n": 3, "sum": float(x.flip(0).sum())}],
        lambda x: (x, {"sum": float(x.sum()), "n": 3}),
        randn(999),
    ),
    "complex numbers": (
        lambda x: x.flip(-1).sum(-1),
        row_sum,
        torch.complex(randn(8, 999), randn(9, 999)[1:]),
    ),
    "an empty result": (lambda x: torch.empty(0), row_sum, randn(0, 4)),
}
WRONG = {
    "one element of a million": (lambda x: changed(x * 2, 777_777, 0.01), lambda x: x * 2, randn(1 << 20)),
    "zeros for values near 1e-4": (lambda x: torch.zeros_like(x), lambda x: x * 1e-4, randn(999, dtype=F16)),
    **{
        f"accumulating in {d}": (lambda x: in_chunks(x, 512, x.dtype), row_sum, randn(64, 32768, dtype=d))
        for d in (F16, BF16)
    },
    "float32 inside float64": (lambda x: x.float().sum(-1).double(), row_sum, randn(64, 999, dtype=F64)),
    "float16 inside float32": (lambda x: x.half().float().sum(-1), row_sum, randn(64, 999)),
    "a dropped column": (lambda x: x[:, :-1].sum(-1), row_sum, randn(64, 4096, dtype=BF16)),
    "TF32 that was not declared": (lambda a: tf32(a) @ tf32(a), lambda a: a @ a, randn(128, 128)),
    "round for floor": (lambda x: changed(x.floor(), 5, 1), torch.floor, torch.arange(9.0)),
    "a number for NaN": (lambda x: x.log().nan_to_num(0, float("inf"), -float("inf")), torch.log, SPECIAL),
    "the other infinity": (
        lambda x: x.log().nan_to_num(float("nan"), float("inf"), float("inf")),
        torch.log,
        SPECIAL,
    ),
    "a small value beside a mask": (
        lambda x: changed(x.clone(), 1, 1),
        torch.clone,
        torch.tensor([torch.finfo(F32).min, 1.0]),
    ),
    "fp8 of another scale": (lambda x: (x * 1.5).to(FP8), lambda x: x.to(FP8), randn(999)),
    "an integer that is one off": (lambda x: changed(x + 0, 3, 1), torch.clone, torch.full((9,), 2**60)),
    "a wrong number beside the tensors": (lambda x: (x, 3), lambda x: (x, 4), randn(2)),
    "zeros beside a mask of -1e9": (lambda x: masked(x * 0), masked, randn(64, 64)),
    "zeros where float32 inputs cancel": (
        lambda x: torch.zeros_like(x, dtype=BF16),
        lambda x: (x - x.mean()).to(BF16),
        randn(999) + 1000,
    ),
    "a tuple for a tensor": (lambda x: (x,), torch.clone, randn(2)),
    "a missing output": (lambda x: (x,), lambda x: (x, x), randn(2)),
    "no result": (lambda x: None, torch.clone, randn(2)),
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_result_passes(name):
    check(*RIGHT[name])


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_result_is_rejected(name):
    with pytest.raises(AssertionError):
        check(*WRONG[name])


def test_tf32_passes_where_it_is_declared():
    check(*WRONG["TF32 that was not declared"], precision="tf32")


def test_tf32_passes_beside_a_kink():
    check(lambda a: (tf32(a) @ tf32(a)).relu(), lambda a: (a @ a).relu(), randn(256, 256), precision="tf32")


def test_a_mask_does_not_loosen_top_k():
    zeros = torch.zeros(8, 1), torch.zeros(8, 1, dtype=torch.int64)
    with pytest.raises(AssertionError):
        check(lambda x: zeros, lambda x: masked(x).topk(1), randn(8, 8), compare=vt.compare_topk(masked))


def test_a_rejection_names_the_result_the_count_and_the_worst():
    def run(x):
        indices = torch.arange(12).view(3, 4)
        indices[1, 0], indices[2, 3] = 5, -1
        return x, indices

    with pytest.raises(AssertionError) as raised:
        check(run, lambda x: (x, torch.arange(12).view(3, 4)), randn(2))
    assert (
        raised.value.at({"n": 2})
        == "output 1 differs in 2 of 12 elements at n=2; worst at [2, 3]: got -1, expected 11."
    )


@pytest.mark.parametrize("free", [8 << 20, 0], ids=["float32 fits", "nothing fits"])
def test_a_workload_too_large_for_float64_is_still_checked(monkeypatch, free):
    def reference(x):
        assert x.dtype != F64
        return x.sum(-1)

    monkeypatch.setattr(comparison, "free_memory", lambda device: free)
    x = randn(64, 4096, dtype=F16)
    check(lambda x: in_chunks(x, 64, F32), reference, x)
    with pytest.raises(AssertionError):
        check(lambda x: x[:, :-1].sum(-1), reference, x)


@pytest.mark.parametrize(
    ("compare", "message"),
    [
        (
            lambda got, expected, args: torch.testing.assert_close(got, expected),
            "compare fails; Tensor-likes",
        ),
        (lambda got, expected, args: torch.allclose(got, expected), "compare returns False"),
        (lambda got, expected, args: args[0][got.long() + 99], "compare raises IndexError"),
    ],
)
def test_a_custom_comparison_rejects_however_it_says_no(compare, message):
    with pytest.raises(AssertionError, match=message):
        check(lambda x: x + 1, torch.clone, randn(4), compare=compare)


TIES = torch.tensor([[5.0, 1.0, 5.0, 5.0, 7.0, -float("inf")]])


def top(values, indices, **options):
    result = torch.tensor([values]), torch.tensor([indices], dtype=torch.int32)
    check(lambda x: result, lambda x: x.topk(3), TIES, compare=vt.compare_topk(**options))


def test_top_k_may_break_ties_either_way_and_come_in_any_order():
    top([7.0, 5.0, 5.0], [4, 3, 2], ordered=True)
    top([5.0, 7.0, 5.0], [0, 4, 3])
    top([7.00001, 5.0, 5.0], [4, 3, 2], scores=lambda x: x)


@pytest.mark.parametrize(
    ("values", "indices", "options", "message"),
    [
        ([7.0, 5.0, 5.0], [4, 2, 2], {}, "repeats an index"),
        ([7.0, 5.0, 5.0], [4, 2, 1], {}, "does not point at its values"),
        ([7.0, 5.0, 5.0], [4, 2, -1], {}, "out of range"),
        ([7.0, 5.0, -float("inf")], [4, 2, 5], {"scores": lambda x: x}, "got -inf, expected 5"),
        ([7.0, 5.0, 1.0], [4, 2, 1], {}, "got 1, expected 5"),
        ([7.00001, 5.0, 5.0], [4, 3, 2], {}, "got 7.00001, expected 7"),
        ([5.0, 7.0, 5.0], [0, 4, 3], {"ordered": True}, "must be in order"),
    ],
)
def test_a_wrong_top_k_is_rejected(values, indices, options, message):
    with pytest.raises(AssertionError, match=message):
        top(values, indices, **options)


def test_a_result_with_no_floats_needs_no_precise_reference():
    runs = []

    def reference(x):
        runs.append(x.dtype)
        if len(runs) > 5:
            raise SystemExit("The reference is being run without end.")
        return x.argmax(-1)

    kernel = vt.tunable(space={"a": [0]}, reference=reference, name="k")(lambda x, *, config: x.argmax(-1))
    Case(kernel.declaration, {"x": randn(3, 5)}).expected.prepare()
    assert runs == [F32]
