"""A config that joins an autotuner's list is tried by the next tuning run, and nothing else is."""

import pytest
import torch
import triton
import triton.language as tl

import veritune as vt
from veritune.storage.records import Entry

pytestmark = [pytest.mark.triton, pytest.mark.slow]


@triton.jit
def double(x, out, n, PAD: tl.constexpr):
    at = tl.arange(0, 16)
    tl.store(out + at, 2 * tl.load(x + at, at < n), at < n)


def launch(count, device):
    kernel = vt.autotune([triton.Config({"PAD": pad}) for pad in range(count)], ["n"])(double)
    x = torch.rand(12, device=device)
    kernel[(1,)](x, torch.empty_like(x), 12)
    return kernel.best_config.kwargs["PAD"]


def tuned(count, device, **options):
    with vt.tuning(**options) as results:
        launch(count, device)
    return results


def as_the_first_release_stored_it(entry, db):
    fields = entry.model_dump()
    del fields["origin"]["configs"]
    db.add([Entry.model_validate(fields | {"replaces": [entry.id]})])
    vt.refresh()


@pytest.mark.parametrize(
    ("count", "options", "is_old"), [(3, {}, False), (3, {}, True), (12, {"trials": 3}, False)]
)
def test_an_added_config_is_tried_once(device, db, monkeypatch, count, options, is_old):
    [first] = tuned(count, device, **options)
    if is_old:
        as_the_first_release_stored_it(first.entry, db)
    assert tuned(count, device, **options) == []
    monkeypatch.setenv("VERITUNE_ON_MISS", "error")
    assert launch(count + 1, device) == first.winner["PAD"]

    [second] = tuned(count + 1, device, **options)
    tried = [trial.config["PAD"] for trial in db.trials(second.entry.scope, {"n": 12})]
    assert count in tried and len(tried) == len(set(tried)) == 4
    assert db.live() == [second.entry]
    assert tuned(count + 1, device, **options) == tuned(count + 1, device) == []


def test_an_old_search_that_stopped_early_is_not_taken_up_unless_the_list_grew(device, db):
    [first] = tuned(6, device, trials=3)
    as_the_first_release_stored_it(first.entry, db)
    assert tuned(6, device, trials=3) == tuned(6, device) == []
    [second] = tuned(7, device, trials=3)
    assert [trial.config["PAD"] for trial in second.trials][3:] == [6]
