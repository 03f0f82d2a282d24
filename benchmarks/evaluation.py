"""How often the intervals of `evaluate` hold the truth, and how wide they are.

The logs are made here, in plain NumPy, by Thompson sampling or an even split. Every policy's value
is known. An interval that is withheld, because the log does not cover the policy, is left out of
the coverage and counted apart.
"""

from common import run, show  # isort: skip

import warnings
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import special

import bayesbandit as bb

REPLICATIONS, SEED = 1000, 0
DRAWS = 200  # Behind each Thompson propensity. The arms are then drawn from these very shares.


@dataclass
class Arms:
    """Clicks, whose rates move steadily to ``final`` if it is given, or at once if ``is_sudden``.

    With ``spread``, each click is worth a log-normal amount of mean 1. Each arm's propensity is at
    least ``floor``.
    """

    rates: tuple
    rounds: int
    batch: int
    spread: float = 0.0
    final: tuple | None = None
    is_sudden: bool = False
    floor: float = 0.0

    def bandit(self):
        make = bb.models.gaussian if self.spread else bb.models.beta_bernoulli
        self.model = getattr(self, "model", None) or make(len(self.rates))
        return bb.Bandit(self.model, random_seed=0)

    def policies(self):
        last = len(self.rates) - 1
        even = dict.fromkeys(range(last + 1), 1 / (last + 1))
        return {"first": 0, "last": last, "even": even}

    def rates_by_batch(self):
        time = np.linspace(0, 1, self.rounds // self.batch)[:, None]
        time = time.round() if self.is_sudden else time
        return (1 - time) * self.rates + time * (self.final or self.rates)

    def truths(self):
        rates = self.rates_by_batch().mean(axis=0)
        return np.array([rates[0], rates[-1], rates.mean()])

    def log(self, rng, is_adaptive):
        n = len(self.rates)
        counts, parts = np.ones((2, n)), []
        for rates in self.rates_by_batch():
            split = np.full(n, 1 / n)
            if is_adaptive:
                split = np.bincount(rng.beta(*counts, (DRAWS, n)).argmax(1), minlength=n) / DRAWS
                split = self.floor + (1 - n * self.floor) * split
            arm = split.cumsum()[:-1].searchsorted(rng.random(self.batch))
            click = rng.random(self.batch) < rates[arm]
            np.add.at(counts, (1 - click, arm), 1)
            parts.append([arm, click, split[arm]])
        arm, click, propensity = np.concatenate(parts, axis=1)
        amount = rng.lognormal(-(self.spread**2) / 2, self.spread, self.rounds)
        return {"arm": arm.astype(int), "reward": click * amount, "propensity": propensity}

    def chances(self, log):
        """What each policy gives to the arm that was played."""
        n, arm = len(self.rates), log["arm"]
        return [arm == 0, arm == n - 1, np.full(len(arm), 1 / n)]


@dataclass
class Lines:
    """Two arms with means ±x / 2, for x ~ N(0, 1), and both with ``bend`` (x² − 1) besides.

    The logging policy and the outcome model take the means for straight lines. Each arm's
    propensity is at least ``floor``.
    """

    rounds: int
    batch: int
    bend: float = 0.0
    floor: float = 0.0

    def bandit(self):
        self.model = getattr(self, "model", None) or bb.models.linear(2, ["one", "x"])
        return bb.Bandit(self.model, context=["x"], random_seed=0)

    def policies(self):
        return {
            "first": 0,
            "by sign": lambda c: np.where(c["x"] > 0, 0, 1),
            "even": {0: 0.5, 1: 0.5},
        }

    def truths(self):
        return np.array([0.0, np.sqrt(2 / np.pi) / 2, 0.0])

    def log(self, rng, is_adaptive):
        precision, shift, parts = np.array([np.eye(2)] * 2), np.zeros((2, 2)), []
        for _ in range(self.rounds // self.batch):
            x = np.column_stack([np.ones(self.batch), rng.standard_normal(self.batch)])
            first = np.full(self.batch, 0.5)
            if is_adaptive:
                covariance = np.linalg.inv(precision)
                means = np.einsum("aij,aj->ai", covariance, shift)
                spread = np.sqrt((x @ covariance.sum(0) * x).sum(1))
                first = special.ndtr(x @ (means[0] - means[1]) / spread)
                first = first.clip(self.floor, 1 - self.floor)
            arm = 1 * (rng.random(self.batch) >= first)
            mean = (0.5 - arm) * x[:, 1] + self.bend * (x[:, 1] ** 2 - 1)
            reward = rng.normal(mean)
            np.add.at(precision, arm, x[:, :, None] * x[:, None])
            np.add.at(shift, arm, x * reward[:, None])
            parts.append([arm, reward, np.where(arm, 1 - first, first), *x.T])
        arm, *others = np.concatenate(parts, axis=1)
        names = "reward", "propensity", "one", "x"
        return {"arm": arm.astype(int), **dict(zip(names, others, strict=True))}

    def chances(self, log):
        arm = log["arm"]
        return [arm == 0, arm == (log["x"] <= 0), np.full(len(arm), 0.5)]


WORLDS = {
    "equal arms": Arms((0.3, 0.3, 0.3), 2000, 20),
    "clear winner": Arms((0.3, 0.4, 0.5), 2000, 20),
    "contexts": Lines(2000, 20),
    "contexts, floor of 5%, wrong model": Lines(2000, 20, bend=0.5, floor=0.05),
    "rare clicks": Arms((0.004, 0.005, 0.008), 10_000, 250),
    "skewed revenue": Arms((0.03, 0.04, 0.05), 5000, 125, spread=1.25),
    "all rise": Arms((0.1, 0.1, 0.1), 2000, 20, final=(0.3, 0.3, 0.3)),
    "all jump, floor of 5%": Arms(
        (0.1, 0.12, 0.15), 2000, 20, final=(0.3, 0.35, 0.4), is_sudden=True, floor=0.05
    ),
    "all fall": Arms((0.3, 0.35, 0.4), 2000, 20, final=(0.1, 0.12, 0.15)),
    "the best and worst swap": Arms((0.2, 0.3, 0.4), 2000, 20, final=(0.4, 0.3, 0.2)),
}


def wald_width(chance, log):
    """Of the textbook 95% interval around the self-normalised estimate."""
    weight = chance / log["propensity"]
    errors = weight * (log["reward"] - np.average(log["reward"], weights=weight))
    return 2 * special.ndtri(0.975) * np.linalg.norm(errors) / weight.sum()


def measure(world, is_adaptive, methods, replications=REPLICATIONS):
    """For each method, whether each policy's interval was given and held, and its width.

    ``paired`` says the same of its difference from the even split, and is NaN if there is none.
    """
    rng, truths, records = np.random.default_rng(SEED), world.truths(), []
    for _ in range(replications):
        log, bandit = world.log(rng, is_adaptive), world.bandit()
        bandit.update_from(pd.DataFrame(log), propensity="propensity")
        wald = [wald_width(chance, log) for chance in world.chances(log)]
        for method in methods:
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                found = bb.evaluate(bandit, world.policies(), baseline="even", method=method)
            value, lb, ub = found[["value", "lb", "ub"]].to_numpy().T
            gaps = truths - truths[-1]
            paired = (found["difference_lb"] <= gaps) & (gaps <= found["difference_ub"])
            paired = np.where(
                np.isnan(found["difference"]) | (found.index == "even"), np.nan, paired
            )
            results = np.isnan(value), (lb <= truths) & (truths <= ub), paired, ub - lb, wald
            records += [(method, *row) for row in zip(found.index, *results, strict=True)]
    columns = ["method", "policy", "withheld", "held", "paired", "width", "wald"]
    return pd.DataFrame(records, columns=columns)


def report(title, is_adaptive):
    """The interval of "ips" holds that of "snips", so it needs no run of its own."""
    rows = []
    for name, world in WORLDS.items():
        records = measure(world, is_adaptive, ["dr", "snips"])
        for (method, policy), own in records.groupby(["method", "policy"], sort=False):
            given = own[~own["withheld"]]
            rows.append(
                {"world": name, "method": method, "policy": policy}
                | {"withheld": own["withheld"].mean(), "coverage": given["held"].mean()}
                | {"of differences": own["paired"].mean(), "of all": own["held"].mean()}
                | {"width / Wald": given["width"].mean() / given["wald"].mean()}
            )
    show(f"{title}: 95% intervals, {REPLICATIONS:,} logs each", rows)


def thompson():
    report("Logs from Thompson sampling", True)


def uniform():
    report("Logs from an even split", False)


if __name__ == "__main__":
    run(thompson, uniform)
