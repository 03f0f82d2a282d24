"""Whatever else befalls a bandit, it chooses as a twin that only chose and learned."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from helpers import both_paths
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

import bayesbandit as bb

ARMS = ["A", "B", "C"]
MODEL = bb.models.beta_bernoulli(ARMS)
arms, rewards = st.sampled_from(ARMS), st.sampled_from([0, 1])


class Experiment(RuleBasedStateMachine):
    def __init__(self, inference):
        super().__init__()
        self.inference, self.rounds = inference, []
        self.folder = tempfile.TemporaryDirectory()

    @initialize(
        seed=st.integers(0, 100),
        policy=st.sampled_from([bb.Thompson(), bb.BayesUCB(), bb.UCB1(), bb.IDS()]),
        discount=st.sampled_from([1, 0.9]),
    )
    def start(self, seed, policy, discount):
        self.bandit, self.twin = (
            bb.Bandit(MODEL, policy, inference=self.inference, discount=discount, random_seed=seed)
            for _ in "ab"
        )

    @rule(available=st.none() | st.lists(arms, min_size=1))
    def choose(self, available):
        for _ in range(20):
            arm = self.bandit.choose(available=available)
            assert arm == self.twin.choose(available=available)
            assert arm in (available or ARMS)

    @rule(arm=arms, reward=rewards, repeats=st.sampled_from([1, 3, 500]))
    def update(self, arm, reward, repeats):
        for bandit in (self.bandit, self.twin):
            bandit.update(arm, reward, repeats=repeats)
        self.rounds.append((arm, reward, repeats))

    @rule(rows=st.lists(st.tuples(arms, rewards), max_size=5))
    def update_from(self, rows):
        for bandit in (self.bandit, self.twin):
            bandit.update_from({"arm": [a for a, _ in rows], "reward": [r for _, r in rows]})
        self.rounds += [(*row, 1) for row in rows]

    @rule(row=st.sampled_from([("A", 0.5), ("Z", 1), ("B", np.nan)]))
    def bad_update(self, row):
        with pytest.raises(bb.DataError):
            self.bandit.update(*row)
        with pytest.raises(bb.DataError):
            self.bandit.update_from({"arm": ["A", row[0]], "reward": [1, row[1]]})

    @rule(method=st.sampled_from(["prob_best", "summary", "traffic_split"]))
    def look(self, method):
        assert getattr(self.bandit, method)().equals(getattr(self.bandit, method)())

    @rule()
    def save_and_load(self):
        self.bandit.save(path := Path(self.folder.name) / "bandit.nc")
        self.bandit = bb.load(path, MODEL)

    @invariant()
    def history_is_what_was_given(self):
        history = self.bandit.history[["arm", "reward", "repeats"]]
        assert list(history.itertuples(index=False, name=None)) == self.rounds

    def teardown(self):
        self.folder.cleanup()


@pytest.mark.parametrize("inference", both_paths)
def test_experiment(inference):
    run_state_machine_as_test(
        lambda: Experiment(inference),
        settings=settings(
            max_examples=15,
            stateful_step_count=20,
            deadline=None,
            derandomize=True,
            database=None,
            suppress_health_check=list(HealthCheck),
        ),
    )
