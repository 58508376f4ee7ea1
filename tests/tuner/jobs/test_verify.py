"""Stale and imported entries: not served, until `verify` has checked them."""

import json
import time

import pytest
import torch
from facts import rows
from serving import winner
from toys import SHAPE, contest, matrix, row_sum, rows_and_cols, tune

import veritune as vt
from veritune.storage.records import Entry

X = torch.randn(16, 64)


def verify(kernel, **options):
    return vt.verify(kernel, device="cpu", **options)


def statuses(kernel, **options):
    return [verification.status for verification in verify(kernel, **options)]


def wrong_on_odd_rows(x):
    return x.sum(-1) + len(x) % 2


@pytest.mark.slow
def test_after_a_change_of_code_an_entry_is_checked_timed_and_adopted_with_no_search(db):
    old = tune(contest(row_sum)).entry
    kernel, before = contest(row_sum, version=2), rows(db)
    assert statuses(kernel, check=True) == ["stale"] and rows(db) == before
    assert kernel.lookup(X).source == "default"

    [found] = verify(kernel)
    assert (found.status, found.entry.id, kernel.lookup(X).entry.id) == ("adopted", old.id, found.stored.id)
    assert (found.stored.config, found.stored.bucket) == (old.config, old.bucket)
    assert found.stored.runs == 64 and len(found.stored.checked) > 4 and found.time_us < found.default_us
    assert contest(row_sum).lookup(X).entry.id == old.id
    assert statuses(kernel, check=True) == ["ok"]

    # Back to the first code: its entry is the newest again, so a prune keeps it.
    assert statuses(contest(row_sum)) == ["ok"]
    db.prune(days=0)
    assert (contest(row_sum).lookup(X).source, kernel.lookup(X).source) == ("exact", "default")


@pytest.mark.slow
def test_a_stale_config_that_the_new_code_gets_wrong_in_its_bucket_is_revoked_there_alone(db):
    tune(contest(row_sum))
    kernel = contest(wrong_on_odd_rows)
    [found] = verify(kernel)
    assert (found.status, found.passed) == ("revoked", False) and "differs" in found.reason
    assert (kernel.lookup(X).source, contest(row_sum).lookup(X).source) == ("default", "exact")
    assert verify(kernel) == []


@pytest.mark.slow
def test_a_served_entry_that_a_stricter_check_rejects_is_revoked_for_everyone(db):
    tune(contest(wrong_on_odd_rows, slow=row_sum, compare=lambda got, expected, args: None))
    kernel = contest(wrong_on_odd_rows)
    assert statuses(kernel, check=True) == ["wrong"] and kernel.lookup(X).source == "exact"
    assert statuses(kernel) == ["revoked"]
    assert kernel.lookup(X).source == "default" and db.entries() == []


@pytest.mark.slow
def test_a_mistaken_reference_revokes_nothing_for_good(db):
    tune(contest(row_sum))
    assert statuses(contest(row_sum, reference=lambda x: x.sum(-1) + 1, slow=row_sum)) == ["revoked"]
    assert contest(row_sum).lookup(X).source == "exact"


@pytest.mark.slow
def test_an_entry_of_another_compiler_gives_way_to_a_default_that_is_faster_now(db):
    kernel = contest(lambda x: (time.sleep(0.008), x.sum(-1))[1], buckets=None)
    fields = tune(kernel, db=db.store.name + "2").entry.model_dump()
    older = {"scope": fields["scope"] | {"compiler": "torch 2.0.0"}, "config": {"way": "fast"}}
    db.add([Entry(**fields | older)])
    assert statuses(kernel) == ["slower"]
    assert (kernel.lookup(X).source, kernel.lookup(X).config) == ("exact", {"way": "slow"})


def scaled_sum(**declared):
    def kernel(x, negate=False, *, config):
        time.sleep(0.002 * config["wait"])
        return x.sum(-1) * (1 - 2 * negate)

    usual = {"space": {"wait": [1, 0]}, "shape": rows_and_cols, "inputs": matrix, "buckets": {"rows": "pow2"}}
    return vt.tunable(**usual | declared, reference=lambda x, negate: x.sum(-1) * (1 - 2 * negate))(kernel)


@pytest.mark.slow
def test_an_entry_tuned_on_real_views_is_adopted_for_such_views(db):
    call = (torch.randn(70, 17, dtype=torch.float64).T[1:, 1:65], True)
    tune(scaled_sum(), call)
    assert statuses(scaled_sum(version=2)) == ["adopted"]
    assert [scaled_sum(version=2).lookup(*each).source for each in (call, (X,))] == ["exact", "default"]

    kernel = scaled_sum(version=3, inputs=None)
    [found] = verify(kernel)
    assert found.status == "unchecked" and "real arguments" in found.reason
    assert statuses(kernel, calls=[call]) == ["adopted"] and kernel.lookup(*call).source == "exact"


@pytest.mark.slow
def test_an_entry_tuned_on_more_axes_than_inputs_makes_needs_real_arguments(db, caplog):
    def flattening(**declared):
        return scaled_sum(shape=lambda x: {"rows": x[..., 0].numel(), "cols": x.shape[-1]}, **declared)

    call = (torch.randn(4, 2, 64).transpose(0, 1),)
    tune(flattening(buckets=None), call)
    assert vt.warmup(flattening(buckets=None), device="cpu") == 0 and "stay cold" in caplog.text
    [found] = verify(kernel := flattening(buckets=None, version=2))
    assert found.status == "unchecked"
    assert '"x" was tuned with 3 axes, in the order (1, 0, 2), and `inputs` makes it with 2' in found.reason
    assert statuses(kernel, calls=[call]) == ["adopted"]


def moe():
    def fused_moe(x, w, *, config):
        time.sleep(0.002 * (config["BLOCK"] == 1))
        return x.sum(-1) + (config["BLOCK"] == 64)

    return vt.tunable(
        space={"BLOCK": range(1, 100), "op": ["sum"]},
        shape=lambda x, w: {"M": len(x), "K": x.shape[1], "E": len(w), "N": w.shape[1]},
        buckets={"M": "pow2"},
        inputs=lambda M, K, E, N, dtype: (torch.randn(M, K, dtype=dtype), torch.zeros(E, N)),
        reference=lambda x: x.sum(-1),
    )(fused_moe)


@pytest.fixture
def table(db, tmp_path):
    from veritune.tuner.scope.devices import describe

    device = describe(torch.device("cpu")).name.replace(" ", "_")
    configs = {
        "4": {"BLOCK": 17, "op": "sum"},
        "20": {"BLOCK": 128, "num_ctas": 1},
        "40": {"BLOCK": 64, "op": "sum"},
    }
    (file := tmp_path / f"E=2,N=3,device_name={device}.json").write_text(
        json.dumps(configs | {"80": {"op": "exit"}})
    )
    db.import_(file)


@pytest.mark.slow
def test_a_table_is_served_over_its_ranges_once_verified_and_its_wrong_row_never(db, table, tmp_path):
    def served(m):
        lookup = kernel.lookup(torch.randn(m, 8), torch.zeros(2, 3))
        return lookup.source == "exact" and lookup.config["BLOCK"]

    kernel = moe()
    assert not served(4)
    assert {each.reason[:29] for each in verify(kernel)} == {"fused_moe needs a value for K"}
    assert statuses(kernel, sizes={"K": 8}) == ["adopted", "adopted", "revoked", "failed"]
    assert [served(m) for m in (1, 12, 13, 30, 31, 80)] == [17, 17, 128, 128, False, False]
    db.export(tmp_path / "out", format="vllm")
    tables = {"float32" in file.name: list(json.loads(file.read_text())) for file in tmp_path.glob("out/*")}
    assert tables == {True: ["4", "20"], False: ["4", "20", "80"]}


@pytest.mark.slow
def test_a_later_import_is_raced_against_what_is_served(db, tmp_path):
    kernel = vt.tunable(
        space={"wait": [4, 2, 0]}, shape=lambda x: {"M": len(x)}, buckets="pow2", reference=row_sum,
        inputs=lambda M: (torch.randn(M, 64),), name="fused_moe",
    )(lambda x, *, config: (time.sleep(0.001 * config["wait"]), x.sum(-1))[1])  # fmt: skip
    file = tmp_path / "E=2,N=3,device_name=X.json"
    for wait, expected in [(2, ["adopted"]), (0, ["adopted", "ok"]), (2, ["ok", "slower"])]:
        file.write_text(json.dumps({"4": {"wait": wait}}))
        db.import_(file)
        assert sorted(statuses(kernel)) == expected
    assert statuses(kernel, check=True) == ["ok"] and kernel.lookup(X).config == {"wait": 0}


@pytest.mark.slow
def test_once_a_file_is_adopted_the_gate_needs_neither_its_sizes_nor_its_dtype(db, tmp_path):
    (file := tmp_path / "E=2,N=3,device_name=X.json").write_text('{"4": {"BLOCK": 17}}')
    db.import_(file)
    assert statuses(moe(), sizes={"K": 8}, dtype="float64") == ["adopted"]
    assert statuses(moe(), check=True) == statuses(moe(), check=True, sizes={"K": 8}) == ["ok"]
    assert sorted(statuses(moe(), check=True, sizes={"K": 16})) == ["ok", "stale"]


def test_with_nothing_to_verify_no_database_is_made_and_imported_names_are_told(table, tmp_path, caplog):
    assert verify(contest(row_sum), db=tmp_path / "absent.db") == verify(contest(row_sum)) == []
    assert not (tmp_path / "absent.db").exists() and "imported as fused_moe" in caplog.text


def test_imported_configs_are_the_first_that_a_search_tries(table):
    result = tune(moe(), {"M": 16, "K": 8, "E": 2, "N": 3}, trials=3)
    assert [trial.config["BLOCK"] for trial in result.trials] == [1, 99, 64]


def test_unnamed_sizes_go_by_their_order(db, tmp_path):
    timings = [
        [{"kwargs": {"way": way}, "num_warps": 4, "pre_hook": None}, [ms] * 3]
        for way, ms in [("slow", 2), ("fast", 1)]
    ]
    (file := tmp_path / "kernel.autotune.json").write_text(
        json.dumps({"key": [16, 64, "torch.float32"], "configs_timings": timings})
    )
    db.import_(file)
    [found] = verify(kernel := contest(row_sum))
    assert (found.status, found.shape) == ("adopted", SHAPE)
    assert kernel.lookup(torch.randn(9, 33)).config == {"way": "fast"}


def test_an_early_entry_that_was_checked_on_inputs_with_no_work_is_ended(db):
    def inputs(rows, cols):
        return (torch.randn(rows, 0),)

    kernel = contest(row_sum, inputs=inputs, shape=lambda x: {"rows": len(x), "cols": 64}, buckets=None)
    early = winner(kernel, {"way": "fast"}, X).model_dump() | {"judge": kernel.judge_id()}
    db.add([Entry.model_validate(early)])
    assert statuses(kernel, check=True) == ["unchecked"] and kernel.lookup(X).source == "exact"
    assert statuses(kernel) == ["unchecked"] and kernel.lookup(X).source == "default"

    # Today's entries have had a check that could fail, here on real arguments.
    db.add([Entry.model_validate(early | {"origin": early["origin"] | {"definition": "d"}})])
    assert statuses(kernel) == ["unchecked"] and kernel.lookup(X).source == "exact"


@pytest.mark.slow
def test_a_prune_keeps_a_factorys_kernels_that_only_their_versions_tell_apart(db):
    def make(value):
        bias = torch.full((16,), value)
        return contest(lambda x: x.sum(-1) + bias, lambda x: x.sum(-1) + bias, version=value, buckets=None)

    kernels = make(1), make(2)
    assert all(tune(kernel).entry for kernel in kernels)
    assert db.prune(days=0).entries == 0
