import itertools
import random

from veritune.tuner.timing import TimedCall, WallClock, beats, interleave, measure


def rounds(rng, time, noise):
    return [time * rng.lognormvariate(0, noise) for _ in range(15)]


def test_the_luckiest_of_equals_seldom_beats_the_default():
    rng = random.Random(0)
    luckiest = [min((rounds(rng, 1, 0.05) for _ in range(6)), key=lambda r: sorted(r)[7]) for _ in range(300)]
    assert sum(beats(times, rounds(rng, 1, 0.05), 0.03) for times in luckiest) < 30


def test_a_real_gain_counts_unless_it_is_below_the_floor():
    rng = random.Random(0)
    assert all(beats(rounds(rng, 0.8, 0.05), rounds(rng, 1, 0.05), 0.03) for _ in range(100))
    assert not beats([0.995] * 15, [1.0] * 15, 0.01)


def test_a_config_that_is_far_behind_or_steady_gets_few_readings():
    def readings(best_us, noise):
        counts, clock = [], itertools.cycle([100 - noise, 100.0, 100 + noise])
        assert measure(lambda n: counts.append(n) or list(itertools.islice(clock, n)), best_us) == 100
        return sum(counts)

    assert (readings(10, 2), readings(95, 2), readings(None, 2)) == (3, 15, 15)
    assert (readings(95, 0.1), readings(None, 0.1)) == (3, 15)


def test_one_slow_reading_is_not_steady():
    clock = iter([360_000.0, 290_000.0, 291_000.0])
    assert measure(lambda count: list(itertools.islice(clock, count)), 300_000.0) == 291_000


def test_a_race_ends_early_only_if_every_finalist_is_steady():
    def noisy(noise):
        clock = itertools.cycle([100 - noise, 100.0, 100 + noise])
        return lambda count: [next(clock)] * count

    assert len(interleave([noisy(0.1), noisy(0.1)], 60, 60)[0]) == 5
    assert len(interleave([noisy(0.1), noisy(2)], 60, 60)[0]) == 15


def test_drift_favours_no_finalist():
    clock = iter(range(1000, 10**6, 10))
    first, second = interleave([lambda count: [next(clock) for _ in range(count)]] * 2, 60, 60)
    assert sum(one < other for one, other in zip(first, second, strict=True)) in (7, 8)


def test_arguments_are_restored_before_every_timed_run():
    events = []
    WallClock().read(TimedCall(lambda: events.append("run"), lambda: events.append("reset")), 2)
    assert events == ["reset", "run"] * 2
