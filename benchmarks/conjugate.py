"""The conjugate live loop and a conjugate study, beside other bandit libraries."""

from common import Problem, cpu_seconds, run, show, simulate  # isort: skip

import bayesianbandits as peer
import numpy as np
import pymab
from mabwiser.mab import MAB, LearningPolicy
from pymab.policies import BernoulliThompsonSamplingPolicy, LinearThompsonSamplingPolicy

import bayesbandit as bb

ARMS = list(range(10))


def ours(name):
    bandit = Problem(name, 1, 0).bandit()
    return bandit.choose, bandit.update


def with_pymab(name):
    rng = np.random.default_rng(0)
    if name == "beta_bernoulli":
        policy = BernoulliThompsonSamplingPolicy(n_arms=10)
        return lambda _: policy.select_action(rng=rng), lambda a, r, _: policy.update(
            action=a, reward=r
        )
    linear = LinearThompsonSamplingPolicy(n_arms=10, n_features=10)
    # pymab wants a row of features for each arm. Making them is not charged to it.
    return (
        lambda c: linear.select_action(rng=rng, context=c["tiled"]),
        lambda a, r, c: linear.update(action=a, reward=r, context=c["tiled"]),
    )


def with_mabwiser(name):
    if name == "beta_bernoulli":
        mab = MAB(ARMS, LearningPolicy.ThompsonSampling())
        mab.fit([0], [0])
        return lambda _: mab.predict(), lambda a, r, _: mab.partial_fit([a], [r])
    linear = MAB(ARMS, LearningPolicy.LinTS())
    linear.fit([0], [0.0], np.zeros((1, 10)))
    return lambda c: linear.predict(c["x"][None]), lambda a, r, c: linear.partial_fit(
        [a], [r], c["x"][None]
    )


def with_bayesianbandits(name):
    if name == "beta_bernoulli":
        arms = [
            peer.Arm(a, lambda p: p[..., 1], peer.DirichletClassifier({0: 1.0, 1: 1.0}))
            for a in ARMS
        ]
        agent = peer.Agent(arms, peer.ThompsonSampling(), 0)
        return lambda _: agent.pull()[0], lambda a, r, _: agent.update(np.array([int(r)]))
    arms = [peer.Arm(a, learner=peer.NormalRegressor(1.0, 1.0)) for a in ARMS]
    linear = peer.ContextualAgent(arms, peer.ThompsonSampling(), 0)
    return lambda c: linear.pull(c["x"][None])[0], lambda a, r, c: linear.update(
        c["x"][None], np.array([r])
    )


def live_loop():
    libraries = {
        "bayesbandit": ours,
        "pymab": with_pymab,
        "MABWiser": with_mabwiser,
        "bayesianbandits": with_bayesianbandits,
    }
    rows = []
    for name in ("beta_bernoulli", "linear"):
        plain, tiled = Problem(name, 2000, 0), Problem(name, 2000, 0)
        tiled.contexts = [c and {"tiled": np.tile(c["x"], (10, 1))} for c in tiled.contexts]
        # Taking turns, and the best of several, keeps a busy machine from favouring anyone.
        times = [
            {
                label: (tiled if label == "pymab" else plain).seconds_per_round(*make(name))
                for label, make in libraries.items()
            }
            for _ in range(7)
        ]
        best = {label: min(run[label] for run in times) for label in libraries}
        rows += [
            {
                "model": name,
                "library": label,
                "µs a round": 1e6 * seconds,
                "÷ bayesbandit": seconds / best["bayesbandit"],
            }
            for label, seconds in best.items()
        ]
    show("Live loop: choose plus update", rows)


def study():
    model = bb.models.beta_bernoulli(10)

    def play(replications):
        simulate(model, model, horizon=1000, replications=replications)

    experiment = pymab.Experiment(
        environment=pymab.BanditEnvironment(
            np.random.default_rng(0).random(10), pymab.BernoulliReward()
        ),
        policies={"thompson": BernoulliThompsonSamplingPolicy(n_arms=10)},
        config=pymab.ExperimentConfig(horizon=1000, n_replicates=300, seed=0, backend="rust"),
    )
    play(10)
    runs = [
        (1e7 / cpu_seconds(lambda: play(10_000)), 3e5 / cpu_seconds(experiment.run))
        for _ in range(3)
    ]
    own, other = np.max(runs, axis=0)
    show("Study: rounds a second", [{"bayesbandit": own, "pymab": other, "ratio": own / other}])


if __name__ == "__main__":
    run(live_loop, study)
