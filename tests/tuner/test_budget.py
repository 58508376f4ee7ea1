"""Sharing out a job's time."""

import math

import pytest

from veritune.tuner.budget import Budget


def test_a_part_ends_with_the_whole_but_not_the_whole_with_a_part():
    whole = Budget()
    one, other = whole.part(), whole.part(3600).part()
    one.cancel()
    assert (one.is_spent, other.is_spent, whole.seconds_left) == (True, False, math.inf)
    assert other.seconds_left <= 3600 and other.whole is whole
    whole.cancel()
    assert other.is_spent


def test_the_time_that_is_left_is_shared_by_the_number_of_workloads():
    budget = Budget(3600)
    assert budget.seconds_for(1, of=4) == pytest.approx(900, abs=10)
    budget.extend(400)
    assert budget.seconds_for(3, of=4) == pytest.approx(3000, abs=10)


def test_a_budget_that_starting_up_has_spent_gets_a_little_back():
    budget = Budget(3600)
    budget.end_in(-1)
    assert budget.is_spent
    budget.allow_for_startup()
    assert 0 < budget.seconds_left <= 3
