import heapq
import logging
import math
import pickle
import random
import subprocess
import sys

import numpy as np
import optuna
import pytest
from optuna.trial import TrialState
from threadpoolctl import ThreadpoolController

from veritune.storage.errors import InputError
from veritune.storage.values import key_of
from veritune.tuner.declare.space import Space, pow2
from veritune.tuner.search.candidates import CandidatePool
from veritune.tuner.search.evaluator import Prior, Trial
from veritune.tuner.search.model import Covariance, PriorModels
from veritune.tuner.search.study import search

SIZES = pow2(1, 128)
CUBE = Space.parse({"a": SIZES, "b": SIZES, "c": SIZES, "d": [1, 2, 3]}, "space")
BEST = {"a": 64, "b": 2, "c": 16, "d": 3}
MIXED = Space.parse(
    [
        {"kind": ["x"], "n": [1, 1.0, True, None, "1"], "m": [0, 1, 2]},
        {"kind": ["y", "x"], "f": [0.5, -1.5], "m": [0, 1, 2]},
        {"kind": ["y"], "f": [0.5, 2.5], "m": [2, 3]},
    ],
    "space",
).where(lambda config: config["m"] != 1)


def bowl(config, best=BEST):
    return 10 + sum(math.log2(config[name] / value) ** 2 for name, value in best.items())


def arbitrary(config):
    return random.Random(key_of(config)).choice([None, 1.0, 2.0, 3.0, 5.0])


def trial(config, time):
    return Trial(config, "failed", reason="no") if time is None else Trial(config, "ok", time)


class Simulated:
    """Ends configs one by one, in the order of their delays. A time of None is a failure."""

    def __init__(self, time=bowl, width=4, delay=lambda config: 1, deadline=math.inf):
        self.width, self.submitted, self.ended, self.loads = width, [], [], []
        self._time, self._delay, self._deadline, self._now, self._flying = time, delay, deadline, 0, []

    def submit(self, config):
        self.submitted.append(dict(config))
        heapq.heappush(self._flying, (self._now + self._delay(config), len(self.submitted), config))

    def collect(self):
        self.loads.append(len(self._flying))
        self._now, _, config = heapq.heappop(self._flying)
        if self._now > self._deadline:
            return []
        self.ended.append(trial(config, self._time(config)))
        return self.ended[-1:]

    @property
    def keys(self):
        return sorted(map(key_of, self.submitted))

    @property
    def best(self):
        return min(ended.time_us or math.inf for ended in self.ended)


def run(space=CUBE, evaluator=None, **options):
    evaluator = evaluator or Simulated()
    evaluator.study = search(space, evaluator, shape={"n": 1}, **options)
    assert len(set(evaluator.keys)) == len(evaluator.submitted), "a config was submitted twice"
    assert all(config in space or config in options.get("first", ()) for config in evaluator.submitted)
    return evaluator


@pytest.mark.parametrize("seed", range(3))
def test_the_optimum_is_found_in_a_small_share_of_the_space(seed):
    evaluator = run(trials=48, seed=seed)
    assert len(evaluator.ended) == 48
    assert evaluator.study.best_params == BEST


def test_a_seed_decides_the_search():
    assert run(trials=12, seed=1).submitted == run(trials=12, seed=1).submitted
    assert run(trials=12, seed=1).submitted != run(trials=12, seed=-2).submitted


def test_the_evaluator_is_kept_full():
    evaluator = run(evaluator=Simulated(width=7, delay=bowl), trials=30)
    assert evaluator.loads == [7] * 24 + [6, 5, 4, 3, 2, 1]


@pytest.mark.parametrize("options", [{}, {"trials": 1000}, {"exhaustive": True}], ids=str)
def test_a_small_union_of_any_values_is_tried_whole(options):
    evaluator = run(MIXED, Simulated(arbitrary), **options)
    assert sorted(key_of(ended.config) for ended in evaluator.ended) == sorted(map(key_of, MIXED))
    assert len({key_of(told.params) for told in evaluator.study.trials}) == len(evaluator.ended)


def test_a_space_with_no_legal_config_gives_an_empty_study():
    assert run(CUBE.where(lambda config: False)).study.trials == []


def test_first_configs_lead_in_order_and_count_even_outside_the_space():
    first = [BEST | {"a": 3, "extra": "x"}, BEST | {"b": 4}, BEST]
    evaluator = run(first=[*first, first[0]], history=[trial(BEST, 10.0)], trials=6)
    assert evaluator.submitted[:2] == first[:2]
    assert len(evaluator.submitted) == 5


def test_history_is_restored_and_not_repeated_and_only_legal_configs_count():
    history = [*run(trials=10).ended, trial(BEST | {"a": 1000}, 50.0), trial({"gone": "yes"}, None)]
    evaluator = run(history=history, trials=16)
    assert len(evaluator.submitted) == 6
    assert not {key_of(earlier.config) for earlier in history} & set(evaluator.keys)
    configs = [earlier.config for earlier in history] + evaluator.submitted
    assert [told.params for told in evaluator.study.trials] == configs
    assert run(history=history, trials=10).submitted == []


def test_an_empty_collect_ends_the_search_and_leaves_no_trial_running():
    evaluator = run(evaluator=Simulated(deadline=2), exhaustive=True)
    states = [told.state for told in evaluator.study.trials]
    assert states == [TrialState.COMPLETE] * 8 + [TrialState.PRUNED] * 4


def test_regions_that_fail_are_avoided():
    evaluator = run(evaluator=Simulated(lambda c: None if c["c"] > 4 else bowl(c)), trials=48)
    assert sum(ended.status != "ok" for ended in evaluator.ended) < 20  # At random it would be 30.
    assert evaluator.best <= 1.1 * bowl(BEST | {"c": 4})


@pytest.mark.slow
def test_it_stops_by_itself_at_the_optimum():
    evaluator = run(evaluator=Simulated(width=18, delay=bowl))
    assert evaluator.best == 10
    assert len(evaluator.submitted) < 200


@pytest.mark.slow
@pytest.mark.parametrize(
    "time", [lambda config: 5.0, arbitrary, lambda config: None], ids=["flat", "noise", "fail"]
)
def test_it_stops_where_there_is_nothing_to_learn(time):
    assert len(run(evaluator=Simulated(time)).submitted) < CUBE.bound / 1.9


def test_a_hopeless_straggler_is_left_but_the_default_is_waited_for():
    default = {"a": 1, "b": 128, "c": 1, "d": 1}
    delays = iter([500, 1000])
    evaluator = run(evaluator=Simulated(width=8, delay=lambda config: next(delays, 1)), first=[default])
    ended = [done.config for done in evaluator.ended]
    assert default in ended
    assert evaluator.submitted[1] not in ended


def test_a_prior_on_another_scale_of_time_leads_to_the_optimum_sooner():
    near = run(evaluator=Simulated(lambda config: 1e3 * bowl(config, BEST | {"a": 32})), trials=40)
    assert run(priors=[Prior({"n": 2}, near.ended)], trials=10).best < run(trials=10).best


@pytest.mark.slow
def test_misleading_and_unrelated_priors_do_not_hide_the_optimum():
    wrong = run(evaluator=Simulated(lambda c: bowl(c, {"a": 1, "b": 128, "c": 1, "d": 1})), trials=40)
    foreign = [trial({"other": 1}, 1.0), trial(BEST | {"a": "wide"}, 1.0), trial(BEST, None)]
    priors = [Prior({}, wrong.ended), Prior({}, foreign), Prior({}, [])]
    assert run(priors=priors, trials=64).best == run(priors=priors).best == 10


@pytest.mark.slow
def test_only_a_prior_that_predicts_the_trials_shortens_the_search():
    def trials_after(best):
        earlier = run(evaluator=Simulated(lambda config: bowl(config, best)), trials=96).ended
        return len(run(priors=[Prior({}, earlier)]).ended)

    without_priors = 3.2 * math.sqrt(CUBE.bound)
    assert trials_after(BEST | {"a": 32}) < 0.7 * without_priors
    assert trials_after({"a": 1, "b": 128, "c": 1, "d": 1}) >= without_priors


def test_priors_mislead_if_enough_trials_agree_with_none_of_them():
    pool = CandidatePool(CUBE, seed=0)
    ended = {index: trial(pool.configs[index], bowl(pool.configs[index])) for index in range(0, 1536, 37)}
    right = Prior({}, list(ended.values()))
    wrong = Prior({}, [trial(each.config, 1 / each.time_us) for each in right.trials])
    assert PriorModels([wrong], pool).mislead(ended)
    assert not PriorModels([wrong, right], pool).mislead(ended)
    assert not PriorModels([wrong], pool).mislead(dict(list(ended.items())[:8]))


def test_one_config_of_the_first_batch_is_a_control_that_the_priors_did_not_choose():
    corner = {"a": 1, "b": 128, "c": 1, "d": 1}
    prior = Prior({}, run(evaluator=Simulated(lambda config: bowl(config, corner)), trials=40).ended)
    *led, control = run(priors=[prior], trials=4).submitted
    assert bowl(control, corner) > max(bowl(config, corner) for config in led) + 10


def test_what_a_value_does_carries_over_to_configs_with_nothing_else_in_common():
    rugged = np.log([50.0, 50.0, 50.0, 1.0, 0.01])
    others = np.array([[0, 0, 0], [0, 1, 1], [1, 1, 1]])
    [itself, sharing, unrelated], [_, joint_sharing, joint_unrelated] = (
        Covariance(rugged, rugged, additive).between(others[:1], others)[0] for additive in (1.0, 0.0)
    )
    assert itself > sharing > unrelated
    assert sharing - unrelated > 10 * (joint_sharing - joint_unrelated)


def test_the_parameter_that_mattered_in_a_prior_is_expected_to_matter_again():
    earlier = run(evaluator=Simulated(lambda config: bowl(config, {"b": 16})), trials=24).ended
    pool = CandidatePool(CUBE, seed=0)
    covariance = PriorModels([Prior({}, earlier)], pool).covariance()
    # One trial says nothing of the parameters, so a fit to it must leave the expectation as it is.
    a, b, c, d = np.exp(covariance.fitted(pool.points[:1], np.ones(1), steps=20).logs[:4])
    assert b > 4 * max(a, c, d)


def test_the_search_starts_a_little_above_the_middle_of_the_legal_configs():
    space = Space.parse({"a": pow2(1, 256), "b": pow2(1, 256)}, "space")
    narrowed = space.where(lambda config: config["a"] <= 16)
    assert run(space, Simulated(arbitrary), trials=1).submitted == [{"a": 32, "b": 32}]
    assert run(narrowed, Simulated(arbitrary), trials=1).submitted == [{"a": 8, "b": 32}]


@pytest.mark.slow
def test_compiled_configs_are_tried_freely_and_spare_compiles():
    near = run(evaluator=Simulated(lambda config: bowl(config, BEST | {"a": 32})))
    later = run(priors=[Prior({}, near.ended)], cheap=near.submitted)
    compiled = [config for config in later.submitted if config not in near.submitted]
    assert later.best == 10
    assert len(compiled) < 0.7 * len(near.submitted)
    assert len(later.submitted) - len(compiled) > 20


@pytest.mark.slow
def test_trials_of_compiled_configs_stand_in_for_some_of_the_minimum(monkeypatch):
    def compiles():
        later = run(priors=[Prior({}, near.ended)], cheap=near.submitted)
        assert later.best == 10
        return sum(config not in near.submitted for config in later.submitted)

    near = run(evaluator=Simulated(lambda config: bowl(config, BEST | {"a": 32})))
    counted = compiles()
    monkeypatch.setattr("veritune.tuner.search.study._COMPILED_WORTH", 0)
    assert counted < compiles()


@pytest.mark.slow
@pytest.mark.parametrize("axes", [6, 12])
def test_a_vast_space_is_searched_without_being_listed(axes):
    best = {f"p{n}": 2 ** (n * 7 % 10) for n in range(axes)}
    asked = []
    space = Space.parse({name: pow2(1, 512) for name in best}, "space")
    space = space.where(lambda config: asked.append(1) or config["p0"] * config["p1"] <= 256)
    assert run(space, Simulated(lambda config: bowl(config, best)), trials=16 * axes).best <= 10 + axes // 12
    assert len(asked) < 100_000


@pytest.mark.slow
def test_a_budget_is_met_where_few_of_many_configs_are_legal():
    space = Space.parse({name: range(50) for name in "abc"}, "space")
    space = space.where(lambda config: config["a"] == config["b"] == config["c"])
    assert len(run(space, Simulated(arbitrary), trials=60).ended) == 50


SAMPLERS = {
    "tpe": lambda: optuna.samplers.TPESampler(seed=0),
    "random": lambda: optuna.samplers.RandomSampler(seed=0),
    "genetic": lambda: optuna.samplers.NSGAIISampler(seed=0, population_size=4),
    "brute force": lambda: optuna.samplers.BruteForceSampler(seed=0),
    "grid": lambda: optuna.samplers.GridSampler({"kind": ["x"], "n": ["1"], "m": [0], "f": [0.5]}, seed=0),
}


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
@pytest.mark.parametrize("name", SAMPLERS)
def test_another_sampler_exhausts_a_space_with_no_repeats(name):
    sampler = SAMPLERS[name]()
    evaluator = run(MIXED, Simulated(arbitrary), sampler=sampler, trials=1000)
    assert evaluator.keys == sorted(map(key_of, MIXED))
    assert len(evaluator.study.trials) == len(evaluator.keys)
    assert evaluator.study.sampler is sampler


def test_another_samplers_choices_are_followed_in_a_vast_space():
    class Fixed(optuna.samplers.RandomSampler):
        def sample_independent(self, study, trial, name, distribution):
            return 8

    space = Space.parse({name: pow2(1, 512) for name in "abcdefgh"}, "space")
    submitted = run(space, Simulated(arbitrary), sampler=Fixed(), trials=5).submitted
    assert [sum(value != 8 for value in config.values()) for config in submitted] == [0, 1, 1, 1, 1]


@pytest.mark.parametrize("sampler", ["tpe", optuna.samplers.TPESampler], ids=["name", "class"])
def test_what_is_not_a_sampler_is_refused(sampler):
    with pytest.raises(InputError, match="instance of an Optuna sampler"):
        run(sampler=sampler)


@pytest.mark.parametrize("sampler", [lambda: None, SAMPLERS["tpe"]], ids=["ours", "tpe"])
def test_a_study_can_be_pickled(sampler):
    study = run(MIXED, Simulated(arbitrary), sampler=sampler(), trials=12).study
    assert pickle.loads(pickle.dumps(study)).trials == study.trials


def test_another_sampler_stops_by_itself():
    assert len(run(sampler=SAMPLERS["random"]()).submitted) < CUBE.bound / 2


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
def test_optuna_can_analyse_the_study():
    study = run(evaluator=Simulated(lambda config: bowl(config, {"a": 64})), trials=40).study
    assert next(iter(optuna.importance.get_param_importances(study))) == "a"


@pytest.mark.parametrize("sampler", [lambda: None, SAMPLERS["tpe"]], ids=["ours", "tpe"])
def test_optuna_logs_nothing_and_keeps_its_verbosity(caplog, monkeypatch, sampler):
    monkeypatch.setattr(logging.getLogger("optuna"), "propagate", True)
    with caplog.at_level(logging.DEBUG, "optuna"):
        run(MIXED, Simulated(arbitrary), sampler=sampler())
        assert optuna.logging.get_verbosity() == logging.DEBUG
    assert caplog.records == []


def test_blas_has_one_thread_while_a_config_is_chosen_and_gets_the_rest_back():
    blas, seen = ThreadpoolController().select(user_api="blas"), []

    def threads():
        return [library["num_threads"] for library in blas.info()]

    class Watching(optuna.samplers.RandomSampler):
        def before_trial(self, study, trial):
            seen.append(min(threads()))

    with blas.limit(limits=2):
        run(trials=3, sampler=Watching(0))
        assert seen == [1, 1, 1] and set(threads()) == {2}


@pytest.mark.slow
def test_a_trial_and_the_top_k_comparison_load_without_the_search():
    program = (
        "import sys, veritune as vt;"
        "vt.Trial; print(*{'optuna', 'torch'} & set(sys.modules), end='');"
        "vt.compare_topk; print(*{'optuna'} & set(sys.modules), end='')"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == ""
