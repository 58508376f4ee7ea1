import itertools
import random
import re

import pytest
from shown import tried, won

from veritune.storage.selection import Selection
from veritune.tuner.service.page.contents import read_contents
from veritune.tuner.service.page.rendering import render
from veritune.tuner.service.page.searches import effects

AXES = {"BM": [16, 32, 64, 128], "BN": [16, 32, 64, 128], "stages": [2, 3, 4], "way": ["a", "b", None]}
SPACE = [dict(zip(AXES, values, strict=True)) for values in itertools.product(*AXES.values())]


def sampled(time_of, seed, count=32, space=SPACE):
    rng = random.Random(seed)
    return [(config, time_of(config) * rng.uniform(0.97, 1.03)) for config in rng.sample(space, count)]


def search_of(db, *records):
    db.add(records)
    [search] = read_contents(db, Selection()).sections.shown[0].searches.shown
    return search


@pytest.mark.parametrize(("name", "fast"), [("BN", 64), ("stages", 2), ("way", None)])
def test_a_planted_parameter_comes_first_with_its_best_value(name, fast):
    for seed in range(10):
        first = effects(sampled(lambda config: 10 if config[name] == fast else 15, seed))[0]
        assert (first.name, first.best) == (name, fast) and first.share > 0.9


def test_two_planted_parameters_come_in_order():
    found = effects(sampled(lambda config: config["BM"] * (1 + config["stages"]), 0, 64))
    assert [effect.name for effect in found if effect.share > 0.01] == ["BM", "stages"]


def test_noise_is_seldom_credited_to_a_parameter():
    assert sum(effects(sampled(lambda _: 10, seed))[0].share > 0 for seed in range(30)) <= 3


def test_a_parameter_of_one_algorithm_gets_no_credit_for_the_algorithm():
    space = [each | {"SPLIT": each["BM"]} if each["way"] == "a" else each for each in SPACE]
    found = effects(sampled(lambda config: 10 if config["way"] == "a" else 30, 0, 64, space))
    assert found[0].name == "way" and sum(effect.share for effect in found[1:]) < 0.01


def test_few_trials_and_equal_times_name_no_parameter():
    assert effects(sampled(lambda config: config["BM"], 0, 7)) == []
    assert {effect.share for effect in effects([(config, 5.0) for config in SPACE])} == {0}


def test_progress_follows_the_trials_in_their_order_and_only_falls(db):
    trials = [tried({"n": n}, time) for n, time in enumerate([40, 50, 20, 30, 10.1, 10, 900])]
    search = search_of(db, *trials, tried({"n": 9}, status="crashed"), won({"n": 300}))
    assert (search.best_us, search.near_after, search.statuses) == (10, 5, {"ok": 7, "crashed": 1})
    heights = [int(y) for y in re.findall(r"V(\d+)", search.progress.best)]
    assert len(heights) == 4 and heights == sorted(heights)
    assert search.progress.default_y == heights[1] and search.progress.is_capped


def test_a_finalist_that_fails_later_is_rejected_and_is_not_the_best(db):
    late = tried({"n": 1}, 5), tried({"n": 2}, 10), tried({"n": 1}, 5, status="wrong", reason="at n=511")
    search = search_of(db, *late)
    assert (search.best_us, [trial.reason for trial in search.rejected]) == (10, ["at n=511"])


def test_another_tools_trials_have_effects_and_no_progress(db):
    search = search_of(db, *(tried(*trial, created="") for trial in sampled(lambda config: config["BM"], 0)))
    assert (search.progress, search.effects[0].name) == (None, "BM")


@pytest.mark.parametrize("times", [[None], [0], [5], [5, 5], [0, 5e-324, 1e308]])
def test_a_search_with_odd_times_is_drawn(db, times):
    db.add(
        [tried({"n": n}, time, status="ok" if time is not None else "failed") for n, time in enumerate(times)]
    )
    db.add([won({"n": 300}, time_us=times[-1], default_us=times[0]), won({"n": 1}, time_us=1e-300)])
    assert f"{len(times)} trial" in render(db, None, live=False)
