"""Honest logs of every kind fit their propensities, and logs that have lost rows do not."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import bayesbandit as bb
from bayesbandit.log.propensities import contradiction
from bayesbandit.log.record import Log


def missing_shares(log):
    return (found := contradiction(log)) and found.missing


CLICKS = bb.Bandit(bb.models.beta_bernoulli(3)).view().problem
LINES = bb.Bandit(bb.models.linear(3, ["x"]), context=["x"]).view().problem


def log_of(arm, propensity, repeats=1.0, period=0, x=None):
    n = len(arm)
    log = Log(CLICKS if x is None else LINES, 1.0)
    columns = {"arm": arm, "propensity": propensity, "repeats": 1.0 * repeats, "period": period}
    log.stage(
        {name: np.broadcast_to(values, n) for name, values in columns.items()}
        | {"outcomes": np.zeros((n, 1)), "contexts": np.empty((n, 0)) if x is None else x[:, None]}
    )
    log.end = n, np.max(period) + 1
    return log


def drawn(rng, splits):
    arm = (rng.random((len(splits), 1)) > splits.cumsum(axis=1)[:, :-1]).sum(axis=1)
    return arm, splits[np.arange(len(arm)), arm]


def thompson(rng, days=14, visitors=10_000, floor=0.0, rates=(0.05, 0.05, 0.055), lost=0.0):
    """Daily totals. Arm 1 loses the share ``lost`` of its failures."""
    counts, rows = np.ones((2, 3)), []
    for day in range(days):
        split = np.bincount(rng.beta(*counts, (999, 3)).argmax(axis=1), minlength=3) / 999
        split = floor + (1 - 3 * floor) * split
        n = rng.multinomial(visitors, split)
        won = rng.binomial(n, rates)
        n[1] -= lost * (n[1] - won[1])
        counts += won, n - won
        rows += [(arm, split[arm], n[arm], day) for arm in range(3) if n[arm]]
    return [np.array(column) for column in zip(*rows, strict=True)]


def rounded(rng, digits=2):
    arm, propensity, n, day = thompson(rng, visitors=10**6, floor=0.014)
    return log_of(arm, propensity.round(digits), n, day)


def some_missing(rng):
    arm, propensity, n, day = thompson(rng, floor=0.1)
    return log_of(
        arm, np.where((rng.random(len(n)) < 0.2) | (day == 3), np.nan, propensity), n, day
    )


def a_call_for_each_arm(rng):
    arm, propensity, n, _ = thompson(rng)
    return log_of(arm, propensity, n, np.arange(len(n)))


def late_rows(rng):
    arm, propensity, n, day = thompson(rng)
    order = arm.argsort()
    return log_of(arm[order], propensity[order], n[order], day[order] * 10**7)


def subsets(rng):
    """Arm 2 comes late, arm 0 is retired, and each is at times unavailable."""
    splits = rng.random((3000, 3)) * (rng.random((3000, 3)) < [0.7, 1, 0.7])
    splits[:1000, 2] = splits[2000:, 0] = 0
    return log_of(*drawn(rng, splits / splits.sum(axis=1, keepdims=True)), period=np.arange(3000))


def contextual(rng):
    x = rng.standard_normal(3000)
    splits = special.softmax(np.outer(x, [-4, 0, 4]), axis=1)
    return log_of(*drawn(rng, splits), period=np.arange(3000) // 100, x=x)


def sorted_by_arm(rng):
    return log_of(np.sort(rng.integers(3, size=3000)), 1 / 3, period=np.arange(3000))


HONEST = {
    "totals": lambda rng: log_of(*thompson(rng)),
    "tiny propensities": lambda rng: log_of(*thompson(rng, 30, 300, 1e-4, (0.1, 0.2, 0.3))),
    "few rows": lambda rng: log_of(rng.integers(3, size=12), 1 / 3, period=np.arange(12)),
    "three digits": lambda rng: rounded(rng, 3),
} | {
    make.__name__: make
    for make in (
        *(rounded, some_missing, a_call_for_each_arm, late_rows),
        *(subsets, contextual, sorted_by_arm),
    )
}


@pytest.mark.parametrize("kind", HONEST)
def test_honest_logs_fit(kind):
    rng = np.random.default_rng(0)
    alarms = sum(missing_shares(HONEST[kind](rng)) is not None for _ in range(100))
    assert stats.binom.sf(alarms - 1, 100, 0.003) > 0.001


def test_a_log_without_propensities_fits():
    bandit = bb.Bandit(bb.models.beta_bernoulli(2))
    assert missing_shares(bandit.view().log) is None
    bandit.update(0, 1, repeats=1000)
    assert missing_shares(bandit.view().log) is None


def test_an_uneven_count_of_an_even_split():
    bandit = bb.Bandit(bb.models.beta_bernoulli(3))
    totals = {"arm": [0, 1], "reward": 1000, "n": [20_000, 16_200], "propensity": 0.5}
    bandit.update_from(pd.DataFrame(totals), trials="n")
    assert missing_shares(bandit.view().log) == pytest.approx([0, 0.19, 0])


def test_rows_lost_under_thompson_sampling():
    rng = np.random.default_rng(0)
    logs = [log_of(*thompson(rng, 7, floor=0.1, rates=[0.05] * 3, lost=0.2)) for _ in range(100)]
    shares = np.array([missing_shares(log) for log in logs])
    assert shares[:, 1].mean() == pytest.approx(0.19, abs=0.01)
    # An arm at the floor has 7,000 rounds, so a share's standard error is at most 0.017.
    assert shares[:, [0, 2]].max() < 4 * 0.017


def test_an_arm_that_came_late_lacks_nothing():
    counts = np.array([5000, 4000, 2500, 2000, 5000])
    log = log_of([0, 1, 0, 1, 2], [0.5, 0.5, 0.25, 0.25, 0.5], counts, [0, 0, 1, 1, 1])
    assert missing_shares(log) == pytest.approx([0, 0.2, 0], abs=0.03)


@pytest.mark.parametrize("by", ["day", "row", "segment", "number"])
def test_errors_that_cancel_overall_are_found_in_their_part(by):
    rng, every = np.random.default_rng(0), np.arange(4000)
    arm = 1 * (rng.random(4000) < np.where(every < 2000, 0.9, 0.1))
    period = {"day": every // 400, "row": every}.get(by, 0)
    x = {"segment": 1.0 * (every < 2000), "number": every / 4000}.get(by)
    found = contradiction(log_of(arm, 0.5, period=period, x=x))
    assert ("stretch of time" if x is None else "values of 'x'") in found.seen
