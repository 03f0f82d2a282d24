"""The regret figures that no paper gives, from plain NumPy and without the library."""

import numpy as np

HORIZON, DELTA = 1000, 0.05


def regret(means, scores, draw_reward):
    """``scores(pulls, totals, t)`` ranks the arms of every replication at once."""
    pulls, totals = np.zeros((2, *means.shape))
    runs = np.arange(len(means))
    for t in range(1, HORIZON + 1):
        arms = scores(pulls, totals, t).argmax(axis=1)
        pulls[runs, arms] += 1
        totals[runs, arms] += draw_reward(means[runs, arms])
    return HORIZON * means.max(axis=1) - (pulls * means).sum(axis=1)


def gaussian(rule, replications, seed=0):
    """Ten arms from N(0, 1) with unit noise. ``rule`` names a UCB, or is a prior's mean and sd."""
    rng = np.random.default_rng(seed)

    def scores(pulls, totals, t):
        if isinstance(rule, tuple):
            precision = pulls + rule[1] ** -2.0
            return rng.normal((totals + rule[0] / rule[1] ** 2) / precision, precision**-0.5)
        n = pulls.clip(1)
        budget = 2 * np.log(40 * n**2 / DELTA) if rule == "UCB" else 4 * np.log(t / DELTA)
        return np.where(pulls > 0, totals / n + np.sqrt(budget / n), np.inf)

    return regret(rng.standard_normal((replications, 10)), scores, rng.normal)


def rare_clicks(prior_failures, replications, seed=0):
    """Three arms from Beta(1, 50), Beta(1, 100) and Beta(1, 200), under Thompson sampling."""
    rng = np.random.default_rng(seed)
    return regret(
        rng.beta(1, [50, 100, 200], (replications, 3)),
        lambda pulls, totals, t: rng.beta(1 + totals, prior_failures + pulls - totals),
        lambda means: rng.random(len(means)) < means,
    )


if __name__ == "__main__":
    rules = ["UCB", "HoeffdingUCB", (0, 1), (0, 0.1), (0, 10), (-3, 1), (3, 1)]
    jobs = [(gaussian, rule) for rule in rules] + [(rare_clicks, b) for b in ([50, 100, 200], 1)]
    for setup, rule in jobs:
        runs = setup(rule, 4000)
        print(f"{setup.__name__} {rule}: {runs.mean():.2f} ± {runs.std() / len(runs) ** 0.5:.2f}")
