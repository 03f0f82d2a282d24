"""How often a verdict is wrong, in two-week experiments with the troubles of real ones.

Thompson sampling splits 10,000 visitors a day among three arms, with a floor of 10%. The first
verdict to stop, from the seventh day on, counts. It is wrong if it names a winner that is not the
only best arm, or settles on an arm that loses over ten tolerances.
"""

from common import run, show  # isort: skip

import sys
from functools import cache
from typing import NamedTuple

import numpy as np

import bayesbandit as bb

DAYS, FIRST_LOOK, VISITORS, RATE, TOLERANCE = 14, 7, 10_000, 0.05, 1e-4
RUNS = next((int(word) for word in sys.argv if word.isdigit()), 200)


class World(NamedTuple):
    """The last arm is better by the share ``lift``, and joins on ``late_day``."""

    lift: float
    rises: bool = False
    late_day: int = 0
    daily_noise: float = 0.0
    loses_rows: bool = False


WORLDS = {
    "15% better": World(0.15),
    "5% better": World(0.05),
    "equal": World(0),
    "rising, 20% better": World(0.2, rises=True),
    "rising, 5% better": World(0.05, rises=True),
    "rising, late and 8% worse": World(-0.08, rises=True, late_day=5),
    "equal, noisy days": World(0, daily_noise=0.2),
    "equal, lost rows": World(0, loses_rows=True),
}


@cache
def model_for(metric, arms):
    if metric == "clicks":
        return bb.models.beta_bernoulli(arms)
    if metric == "counts":
        return bb.models.gamma_poisson(arms, 1, 1)
    return bb.models.normal_inverse_gamma(arms, 0, 0.01, 1, 0.1)


def day_of(metric, n, rates, is_lost, rng):
    """Totals by arm. Revenue is a log-normal amount of mean 1 from each who buys."""
    events = rng.poisson(n * rates) if metric == "counts" else rng.binomial(n, rates)
    n = n - is_lost * ((n - events) // 5)
    if metric != "revenue":
        return {"reward": events, "n": n}, {}
    amounts = [
        np.pad(rng.lognormal(-0.32, 0.8, k), (0, m - k)) for k, m in zip(events, n, strict=True)
    ]
    sds = [own.std(ddof=1) for own in amounts]
    return {"reward": [*map(np.sum, amounts)], "n": n, "sd": sds}, {"sd": "sd"}


def verdicts(metric, world, rng):
    policy, multiples = bb.MinimumShare(bb.Thompson(), 0.1), np.array([1, 1, 1 + world.lift])
    bandit = bb.Bandit(model_for(metric, 3 - bool(world.late_day)), policy, random_seed=rng)
    for day, base in enumerate(np.linspace(0.04, 0.065, DAYS) if world.rises else [RATE] * DAYS):
        if day == world.late_day > 0:
            bandit = bandit.with_model(model_for(metric, 3))
        split = bandit.traffic_split().values
        arms = np.arange(len(split))
        rates = base * multiples[arms] * np.exp(rng.normal(0, world.daily_noise, len(arms)))
        n = rng.multinomial(VISITORS, split / split.sum())
        totals, columns = day_of(metric, n, rates, world.loses_rows & (arms == 1), rng)
        bandit.update_from(totals | {"arm": arms, "propensity": split}, trials="n", **columns)
        if day + 1 >= FIRST_LOOK:
            yield (verdict := bandit.verdict(TOLERANCE))
            if verdict:
                return


def judged(metric, world, rng):
    *_, last = seen = list(verdicts(metric, world, rng))
    values = RATE * np.array([1, 1, 1 + world.lift])
    is_wrong = last.stop and (
        values.max() - values[last.arm] > 10 * TOLERANCE
        or (last.kind == "winner" and np.sum(values >= values[last.arm]) > 1)
    )
    return (
        is_wrong,
        last.stop and not is_wrong,
        last.kind == "winner",
        any(v.kind == "blocked" for v in seen),
    )


def report(metric):
    rng, rows = np.random.default_rng(0), []
    for name, world in WORLDS.items():
        shares = np.mean([judged(metric, world, rng) for _ in range(RUNS)], axis=0)
        rows.append(
            {"world": name}
            | dict(zip(["wrong", "right", "winner", "ever blocked"], shares, strict=True))
        )
    show(f"Verdicts on {metric}, {RUNS} runs each", rows)


def clicks():
    report("clicks")


def counts():
    report("counts")


def revenue():
    report("revenue")


if __name__ == "__main__":
    run(clicks, counts, revenue)
