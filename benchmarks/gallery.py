"""Ordinary models beside nutpie on the same rows. Name some on the command line, or run them all.

nutpie gets each model's best ordinary form: identical rows merged, hierarchies non-centred, and the
model compiled once. Both sides are run once beforehand, so both have their compiled code on disk.
"""

from common import cpu_seconds, show  # isort: skip

import gc
import sys
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import nutpie
import pandas as pd
import pymc as pm
import pytensor.tensor as pt

import bayesbandit as bb

ROUNDS = 400


class Example(NamedTuple):
    """``prior()`` gives a tuple of variables, and ``outcome`` turns them into a distribution.

    ``outcome(variables, arm, x)`` is for all arms in one context if ``arm`` is a slice, and
    otherwise for rows. ``peer_prior`` is the same prior, in the form that suits nutpie.
    """

    n_arms: int
    n_rows: int
    prior: Callable
    outcome: Callable
    n_features: int = 0
    peer_prior: Callable | None = None


def pooled_rates():
    def prior(is_centred):
        level, spread = pm.Normal("level", -3, 1.5), pm.HalfNormal("spread", 0.5)
        if is_centred:
            return pm.Normal("logit", level, spread, shape=80)
        return level + spread * pm.Normal("z", shape=80)

    def outcome(logit, arm, x):
        return pm.Bernoulli, {"logit_p": logit[arm]}

    return Example(80, 10_000, lambda: prior(True), outcome, peer_prior=lambda: prior(False))


def beta_hierarchy():
    def prior():
        mean, weight = pm.Beta("mean", 2, 8), pm.LogNormal("weight", 4, 0.7)
        return pm.Beta("p", mean * weight, (1 - mean) * weight, shape=30)

    return Example(30, 6000, prior, lambda p, arm, x: (pm.Bernoulli, {"p": p[arm]}))


def outliers():
    def prior():
        return pm.Normal("mean", 0, 0.2, shape=10), pm.InverseGamma("scale", 3, 2)

    def outcome(variables, arm, x):
        return pm.StudentT, {"nu": 4, "mu": variables[0][arm], "sigma": variables[1]}

    return Example(10, 1000, prior, outcome)


def logistic():
    def outcome(weights, arm, x):
        return pm.Bernoulli, {"logit_p": (weights[arm] * x).sum(axis=-1)}

    return Example(5, 1000, lambda: pm.Normal("weights", 0, 0.4, shape=(5, 5)), outcome, 5)


def saturation():
    spend = np.linspace(1, 12, 8)

    def prior():
        ceiling, half = pm.LogNormal("ceiling", 2, 0.5), pm.LogNormal("half", 1, 0.5)
        return ceiling * spend / (half + spend) / (1 + 0.1 * spend), pm.Gamma("shape", 6, 1)

    def outcome(variables, arm, x):
        return pm.Gamma, {"alpha": variables[1], "beta": variables[1] / variables[0][arm]}

    return Example(8, 300, prior, outcome)


def long_counts():
    def prior():
        return pm.LogNormal("mean", 1, 0.02, shape=6), pm.Gamma("dispersion", 4, 1)

    def outcome(variables, arm, x):
        return pm.NegativeBinomial, {"mu": variables[0][arm], "alpha": variables[1]}

    return Example(6, 200_000, prior, outcome)


def demand_curve():
    def prior(is_centred):
        start, step = pm.Normal.dist(1, 0.5), pm.HalfNormal("step", 0.1)
        if is_centred:
            return pm.GaussianRandomWalk("level", sigma=step, init_dist=start, shape=50)
        steps = step * pm.Normal("z", shape=49)
        return pt.concatenate([pm.Normal("start", 1, 0.5)[None], steps]).cumsum()

    def outcome(level, arm, x):
        return pm.Poisson, {"mu": pt.exp(level)[arm]}

    return Example(50, 500, lambda: prior(True), outcome, peer_prior=lambda: prior(False))


def network():
    def prior():
        hidden = pm.Normal("hidden", 0, 0.7, shape=(4, 8))
        return hidden, pm.Normal("out", 0, 0.4, shape=(4, 8)), pm.HalfNormal("noise", 1)

    def outcome(variables, arm, x):
        hidden, out, noise = variables
        return pm.Normal, {
            "mu": (pt.tanh(x @ hidden) * out[arm]).sum(axis=-1),
            "sigma": noise + 0.3,
        }

    return Example(4, 300, prior, outcome, 4)


def zero_inflated():
    def prior():
        slopes = pm.Normal("slopes", 0, 0.5, shape=(2, 2))
        return pm.Normal("level", 1, 0.1, shape=4), pm.Normal("keen", 0.5, 1), slopes

    def outcome(variables, arm, x):
        level, keen, slopes = variables
        psi = pm.math.sigmoid(keen + x @ slopes[0])
        return pm.ZeroInflatedPoisson, {"psi": psi, "mu": pt.exp(level[arm] + x @ slopes[1])}

    return Example(4, 250, prior, outcome, 2)


def ratings():
    def prior():
        gaps = pt.concatenate([pm.Normal("first", -2, 1)[None], pm.Gamma("gaps", 4, 4, shape=3)])
        return pm.Normal("quality", 0, 0.2, shape=6), gaps.cumsum()

    def outcome(variables, arm, x):
        return pm.OrderedLogistic, {"eta": variables[0][arm], "cutpoints": variables[1]}

    return Example(6, 600, prior, outcome)


def shares():
    def prior():
        slopes, precision = pm.Normal("slopes", 0, 0.3, shape=3), pm.Gamma("precision", 8, 0.4)
        return pm.Normal("level", 0, 0.05, shape=5), slopes, precision

    def outcome(variables, arm, x):
        level, slopes, precision = variables
        return pm.Beta, {"mu": pm.math.sigmoid(level[arm] + x @ slopes), "nu": precision}

    return Example(5, 300, prior, outcome, 3)


def putting():
    """A putt drops if its angle errs by less than the hole allows from that distance."""

    def prior():
        usual, spread = pm.Normal("usual", -3.6, 0.5), pm.HalfNormal("spread", 0.2)
        return pt.exp(usual + spread * pm.Normal("z", shape=8))

    def outcome(error, arm, x):
        allowed = pt.arcsin(0.107 / (2 + 18 * pm.math.sigmoid(x[..., 0])))
        return pm.Bernoulli, {"p": pt.erf(allowed / error[arm] / np.sqrt(2))}

    return Example(8, 1000, prior, outcome, 1)


def item_response():
    def prior():
        sharpness = pt.exp(pm.HalfNormal("tau", 0.3) * pm.Normal("z", shape=15))
        return sharpness, pm.HalfNormal("spread", 0.5) * pm.Normal("difficulty", shape=15)

    def outcome(variables, arm, x):
        return pm.Bernoulli, {"logit_p": variables[0][arm] * (x[..., 0] - variables[1][arm])}

    return Example(15, 1000, prior, outcome, 1)


def quantiles():
    def prior():
        slopes = pm.Normal("slopes", 0, 1, shape=2)
        return pm.Normal("level", 0, 0.2, shape=4), slopes, pm.Gamma("b", 6, 4)

    def outcome(variables, arm, x):
        level, slopes, b = variables
        return pm.AsymmetricLaplace, {"mu": level[arm] + x @ slopes, "b": b, "q": 0.8}

    return Example(4, 300, prior, outcome, 2)


TEXTBOOK = [zero_inflated, ratings, shares, putting, item_response, quantiles]
"""Kinds from the examples of PyMC, Bambi and Stan."""

EXAMPLES = [
    *(pooled_rates, beta_hierarchy, outliers, logistic),
    *(saturation, long_counts, demand_curve, network),
    *TEXTBOOK,
]


def one_round(example):
    with pm.Model(coords={"arm": range(example.n_arms)}) as model:
        x = pm.Data("x", np.zeros(example.n_features)) if example.n_features else None
        family, parameters = example.outcome(example.prior(), slice(None), x)
        if family is pm.OrderedLogistic:
            pm.Deterministic("expected_reward", parameters["eta"], dims="arm")
            parameters["compute_p"] = False
        family("reward", **parameters, dims="arm")
    return model


def by_hand(example, log, asked):
    merged = log.value_counts().reset_index()
    x = merged.filter(like="x_").to_numpy()
    with pm.Model() as model:
        variables = (example.peer_prior or example.prior)()
        family, parameters = example.outcome(variables, merged["arm"].to_numpy(), x)
        if family is pm.Bernoulli and not example.n_features:
            totals = log.groupby("arm")["reward"].agg(["size", "sum"])
            _, parameters = example.outcome(variables, totals.index.to_numpy(), x)
            pm.Binomial("y", totals["size"].to_numpy(), **parameters, observed=totals["sum"])
        else:
            logp = pm.logp(family.dist(**parameters), merged["reward"].to_numpy())
            pm.Potential("y", logp * merged["count"].to_numpy() if len(merged) < len(log) else logp)
        family, parameters = example.outcome(variables, slice(None), asked)
        # Each of these rises with the mean, and so has the same best arm.
        value = next(
            (parameters[k] for k in ("mu", "p", "logit_p", "eta") if k in parameters), None
        )
        pm.Deterministic("value", -parameters["beta"] if value is None else value)
    return model


def rounds_from(example, n, rng):
    """Contexts, and every arm's reward, under one draw of the prior."""
    x = rng.standard_normal((n, example.n_features))
    with pm.Model():
        arms = np.tile(np.arange(example.n_arms), n)
        family, parameters = example.outcome(
            example.prior(), arms, x.repeat(example.n_arms, axis=0)
        )
    return x, pm.draw(family.dist(**parameters), random_seed=rng).reshape(n, -1)


def log_of(x, rewards, rng):
    """Under an even split."""
    arms = rng.integers(rewards.shape[1], size=len(x))
    log = pd.DataFrame({"arm": arms, "reward": rewards[np.arange(len(x)), arms]})
    return log.join(pd.DataFrame(x).add_prefix("x_"))


def compare(example, seed=0):
    rng, n = np.random.default_rng(seed), example.n_rows
    x, rewards = rounds_from(example, n + n // 4 + ROUNDS + 1, rng)
    log = log_of(x, rewards, rng)
    asked, made = {"x": x[0]} if example.n_features else None, {}

    def timed(name, work):
        gc.collect()  # A full collection takes longer than some first looks.
        return cpu_seconds(lambda: made.update({name: work()}))

    def sample(draws, chains):
        options = {"cores": 1, "seed": seed, "progress_bar": False}
        return nutpie.sample(made["compiled"], draws=draws, chains=chains, **options)

    def load():
        made["bandit"] = bb.Bandit(one_round(example), context=list(asked or ()), random_seed=seed)
        made["bandit"].update_from(log[:n])
        return made["bandit"].summary(asked)

    def play(rounds):
        for t in rounds:
            context = asked and {"x": x[t]}
            bandit.update(arm := bandit.choose(context), rewards[t, arm], context)

    for _ in range(2):
        compiling = timed(
            "compiled", lambda: nutpie.compile_pymc_model(by_hand(example, log[:n], x[0]))
        )
        first = timed("summary", load)
    fit, refit = (
        timed("fit", lambda: sample(1000, 4)),
        min(cpu_seconds(lambda: sample(1, 1)) for _ in "ab"),
    )
    bandit, values = made["bandit"], made["fit"]["posterior"]["value"].values
    theirs = (values == values.max(axis=-1, keepdims=True)).mean(axis=(0, 1))
    play([n])
    look = cpu_seconds(lambda: bandit.summary(asked))
    batch = cpu_seconds(lambda: (bandit.update_from(log[n + 1 : -ROUNDS]), bandit.summary(asked)))
    each = cpu_seconds(lambda: play(range(len(x) - ROUNDS, len(x)))) / ROUNDS
    return {
        "parameters": bandit.view().problem.layout.size,
        "rows": n,
        "first look s": first,
        "first look ×": (compiling + fit) / first,
        "next look ×": fit / look,
        "next batch ×": fit / batch,
        "round ms": 1e3 * each,
        "round ×": refit / each,
        "P(best) gap": np.abs(made["summary"]["prob_best"].to_numpy() - theirs).max(),
    }


if __name__ == "__main__":
    chosen = [make for make in EXAMPLES if make.__name__ in sys.argv or not sys.argv[1:]]
    show("Times as fast as nutpie", [{"model": m.__name__} | compare(m()) for m in chosen])
