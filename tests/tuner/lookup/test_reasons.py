"""Why a call missed, lookups by sizes, and warming up."""

import pytest
import torch
from facts import revocation
from serving import DECLARED, scaling, winner
from toys import contest, row_sum

import veritune as vt
from veritune.tuner.lookup import serving
from veritune.tuner.lookup.serving import flush_misses

X = torch.ones(16, 64)
SIZES = {"rows": 16, "cols": 64}


@pytest.mark.parametrize(
    ("tuned_on", "scope", "reason"),
    [
        (X[:4], {}, ": no such bucket"),
        (torch.ones(64, 16).T, {}, ": other layout (x is float32, tuned as float32 transposed)"),
        (X.half(), {}, ": other dtype (x is float32, tuned as float16)"),
        (X, {"device": "Other CPU"}, ": other device (tuned on Other CPU)"),
        (X, {"compiler": "torch 1.0"}, ": other torch version (tuned with torch 1.0, and this is torch"),
        (X, {"code": "older"}, ": changed code (`veritune verify KERNEL`"),
        (X[:4], {"code": "older"}, ": no such bucket and changed code"),
        (X, {"arch": "imported"}, ": an imported entry that has not passed"),
        (X, {"kernel": "another"}, ": the kernel has no entries there"),
    ],
)
def test_a_miss_says_what_differs(db, tuned_on, scope, reason):
    kernel = scaling()
    db.add([winner(kernel, 3, tuned_on, **scope)])
    assert (kernel.lookup(X).source, kernel.lookup(X).config) == ("default", {"BLOCK": 1})
    assert reason in kernel.lookup(X).reason


@pytest.mark.triton
def test_an_entry_from_another_triton_is_not_served(db, device):
    kernel, x = scaling(), X.to(device)
    db.add([winner(kernel, 3, x, compiler="triton 3.0.0")])
    assert "other Triton version (tuned with triton 3.0.0" in kernel.lookup(x).reason


def test_a_revoked_entry_is_named_as_such(db):
    entry = winner(kernel := scaling(), 3, X)
    db.add([entry, revocation(3, scope=entry.scope).model_copy(update={"shape": SIZES})])
    assert kernel.lookup(X).reason.endswith("its entry was revoked")


@vt.tunable(**DECLARED)
def at_the_top(x, *, config):
    return x


@pytest.mark.parametrize(
    ("tuned_on", "way_out"),
    [
        (X, f"`veritune verify {__name__}:at_the_top`"),
        (X[:4], f"`veritune tune {__name__}:at_the_top --misses`"),
    ],
)
def test_a_miss_names_the_one_command_that_gets_it_served(db, monkeypatch, tuned_on, way_out):
    db.add([winner(at_the_top, 3, tuned_on, code="older")])
    monkeypatch.setenv("VERITUNE_ON_MISS", "error")
    vt.refresh()
    with pytest.raises(vt.MissError) as raised:
        at_the_top(X)
    assert way_out in str(raised.value) and str(raised.value).count("`veritune ") == 1


@pytest.mark.slow
def test_a_miss_says_that_this_process_tuned_the_call_into_another_database(tmp_path):
    vt.tune(kernel := contest(row_sum), [(X,)], db=tmp_path / "other.db", trials=1)
    assert (
        f"tuned into {tmp_path / 'other.db'}, which calls read only after vt.use" in kernel.lookup(X).reason
    )
    assert "vt.use" not in kernel.lookup(X[:2]).reason
    with serving.using(tmp_path / "other.db"):
        assert kernel.lookup(X).source == "exact"


def test_the_nearest_bucket_is_by_ratio(db):
    kernel = scaling(fallback="nearest")
    db.add([winner(kernel, 2, X[:4]), winner(kernel, 3, torch.ones(128, 64))])
    assert [kernel.lookup(torch.ones(rows, 64)).config["BLOCK"] for rows in (1, 16, 20, 999)] == [2, 2, 3, 3]


@pytest.mark.parametrize("declared", [{}, {"inputs": None}], ids=["inputs", "no inputs"])
def test_a_lookup_by_sizes_is_that_of_the_call_and_allocates_nothing(db, declared):
    kernel, state = scaling(**declared), torch.get_rng_state()
    db.add([winner(kernel, 3, X)])
    assert kernel.lookup_sizes(SIZES, device="cpu") == kernel.lookup(X)
    assert kernel.lookup_sizes(SIZES, "bf16", "cpu").source == "default"
    assert kernel.lookup_sizes({"rows": 2**22, "cols": 2**22}, device="cpu").source == "default"
    assert torch.equal(torch.get_rng_state(), state)
    with pytest.raises(vt.InputError, match='no size "col"'):
        kernel.lookup_sizes({"rows": 16, "col": 64}, device="cpu")
    with pytest.raises(vt.InputError, match=r"needs a value for.*cols"):
        kernel.lookup_sizes({"rows": 16}, device="cpu")


def test_a_warm_up_runs_each_specialisation_of_each_winner_in_its_layout(db):
    seen = set()

    @vt.tunable(**DECLARED)
    def noting(x, *, config):
        seen.add(
            (
                config["BLOCK"],
                x.stride(0) < x.stride(1),
                *(1 if n == 1 else 16 * (n % 16 == 0) for n in x.shape),
            )
        )

    db.add([winner(noting, 2, X, bucket={"rows": [1, None]}), winner(noting, 3, X.T)])
    db.add([winner(noting, 4, X, device="Other CPU"), winner(noting, 4, X.half())])
    state = torch.get_rng_state()
    assert vt.warmup(noting, dtype="float32", device="cpu") == 2
    flush_misses()
    assert seen == {
        (block, block == 3, rows, cols)
        for block, each in [(2, (1, 0, 16)), (3, (0, 16))]
        for rows in each
        for cols in (0, 16)
    }
    assert torch.equal(torch.get_rng_state(), state) and db.miss_records() == []


def test_a_warm_up_finds_the_sizes_of_inputs_for_a_kernel_with_no_shape(db, caplog):
    seen = set()

    def declared(inputs):
        @vt.tunable(space={"BLOCK": [1, 2]}, inputs=inputs)
        def noting(x, *, config):
            seen.add((config["BLOCK"], *x.shape))

        db.add([winner(noting, 2, torch.ones(3, 8), bucket={"x_0": [3, 3], "x_1": [8, 9]})])
        return noting

    assert vt.warmup(declared(lambda n, m, device: torch.ones(m, n, device=device)), device="cpu") == 1
    assert seen == {(2, 3, 8), (2, 3, 9)}
    assert vt.warmup(declared(lambda n, device: torch.ones(3, 2 * n, device=device)), device="cpu") == 0
    assert "1 of noting's entries stay cold" in caplog.text


def test_a_warm_up_takes_a_list(db):
    kernels = [scaling(name=name) for name in "ab"]
    db.add([winner(kernel, 2, X) for kernel in kernels])
    assert vt.warmup(kernels, device="cpu") == 2


def test_warming_up_nothing_is_a_mistake():
    with pytest.raises(vt.InputError, match="Name the kernels"):
        vt.warmup()


def test_a_lookup_by_sizes_chooses_among_stored_scopes_by_a_flag(db):
    @vt.tunable(**DECLARED | {"inputs": None})
    def flagged(x, op, *, config):
        pass

    db.add([winner(flagged, 2, X, "sum"), winner(flagged, 3, X, "max")])
    sizes = dict(zip(("rows", "cols"), X.shape, strict=True))
    found = [flagged.lookup_sizes(sizes | {"op": op}, device="cpu") for op in ("sum", "max", "min")]
    assert [each.config["BLOCK"] for each in found] == [2, 3, 1] and "other argument" in found[2].reason
    with pytest.raises(vt.InputError, match=r"several layouts or flags: op\. Give a flag"):
        flagged.lookup_sizes(sizes, device="cpu")


def test_a_call_whose_every_config_failed_a_doubtful_check_says_why_and_what_to_mend():
    kernel = contest(row_sum, lambda x: x.double().sum(-1), row_sum)
    vt.tune(kernel, [(X,)])
    with pytest.raises(vt.NotApplicable, match=r"has the wrong dtype.*mend the reference"):
        kernel(X)
