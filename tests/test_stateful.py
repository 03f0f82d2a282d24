"""Whatever else befalls a bandit, it chooses as a twin that only chose and learned."""

import copy
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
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
ids, propensities = st.sampled_from([7, "007", "1e5", 2**63 + 1]), st.sampled_from([None, 0.25])
COLUMNS = ["id", "arm", "reward", "trials", "repeats", "propensity", "period"]


class Experiment(RuleBasedStateMachine):
    def __init__(self, inference):
        super().__init__()
        self.inference, self.rows, self.periods, self.retired = inference, [], 0, set()
        self.frozen = []
        self.folder = tempfile.TemporaryDirectory()

    @initialize(
        seed=st.integers(0, 100),
        policy=st.sampled_from([bb.Thompson(), bb.BayesUCB(), bb.UCB1(), bb.IDS()]),
        discount=st.sampled_from([1, 0.9]),
    )
    def start(self, seed, policy, discount):
        self.discount = discount
        self.bandit, self.twin = (
            bb.Bandit(MODEL, policy, inference=self.inference, discount=discount, random_seed=seed)
            for _ in "ab"
        )

    def note(self, rows):
        """What a log should do with rows of an id, arm, reward, trials, repeats and propensity."""
        n_before = len(self.rows)
        for id, arm, *amounts, propensity in rows:
            row = ["" if id is None else str(id), arm, *amounts, propensity or 0, self.periods]
            if old := next((old for old in self.rows if old[0] and old[0] == row[0]), None):
                old[:-1] = *row[:-2], propensity or old[-2] * (old[1] == arm)
            else:
                self.rows.append(row)
        self.periods += len(self.rows) > n_before or not rows

    @rule(available=st.none() | st.lists(arms, min_size=1))
    def choose(self, available):
        allowed = set(available or ARMS) - self.retired
        for _ in range(20 * bool(allowed)):
            arm = self.bandit.choose(available=available)
            assert arm == self.twin.choose(available=available)
            assert arm in allowed

    @rule()
    def draw(self):
        assert self.bandit.draw().equals(self.twin.draw())

    @rule(
        id=st.none() | ids,
        arm=arms,
        reward=rewards,
        repeats=st.sampled_from([1, 3, 500]),
        propensity=propensities,
    )
    def update(self, id, arm, reward, repeats, propensity):
        for bandit in (self.bandit, self.twin):
            bandit.update(arm, reward, repeats=repeats, id=id, propensity=propensity)
        self.note([(id, arm, reward, 1, repeats, propensity)])

    @rule(rows=st.lists(st.tuples(arms, rewards), max_size=5))
    def update_from(self, rows):
        for bandit in (self.bandit, self.twin):
            bandit.update_from({"arm": [a for a, _ in rows], "reward": [r for _, r in rows]})
        self.note([(None, *row, 1, 1, None) for row in rows])

    @rule(rows=st.dictionaries(ids, st.tuples(arms, rewards, st.sampled_from([1, 2, 90]))))
    def export_totals(self, rows):
        table = pd.DataFrame([(id, *row) for id, row in rows.items()], columns=COLUMNS[:4])
        for bandit in (self.bandit, self.twin):
            bandit.update_from(table, id="id", trials="trials")
        self.note([(id, *row, 1, None) for id, row in rows.items()])

    @rule(arm=st.sampled_from(ARMS[:2]))
    def retire(self, arm):
        for bandit in (self.bandit, self.twin):
            bandit.retire(arm)
        self.retired.add(arm)

    @rule(id=ids, row=st.sampled_from([("A", 0.5), ("Z", 1), ("B", np.nan)]))
    def bad_update(self, id, row):
        with pytest.raises(bb.DataError):
            self.bandit.update(*row, id=id)
        table = {"id": [id, "new"], "arm": ["A", row[0]], "reward": [1, row[1]]}
        with pytest.raises(bb.DataError):
            self.bandit.update_from(table, id="id")

    @rule(method=st.sampled_from(["prob_best", "summary", "traffic_split"]))
    def look(self, method):
        assert getattr(self.bandit, method)().equals(getattr(self.bandit, method)())
        self.frozen.append((self.bandit.view(), self.bandit.history))

    @rule()
    def save_and_load(self):
        self.bandit.save(path := Path(self.folder.name) / "bandit.nc")
        self.bandit = bb.load(path, MODEL)

    @rule()
    def go_on_with_a_copy(self):
        self.bandit = copy.copy(self.bandit)

    @rule()
    def change_the_model(self):
        self.bandit, self.twin = self.bandit.with_model(MODEL), self.twin.with_model(MODEL)

    @invariant()
    def history_is_what_was_given(self):
        history = self.bandit.history.reindex(columns=COLUMNS).astype(object)
        history = history.fillna({"id": "", "trials": 1, "propensity": 0})
        assert history.to_numpy().tolist() == self.rows
        assert self.bandit.retired == sorted(self.retired)
        assert all(view.log.to_frame().equals(then) for view, then in self.frozen[-2:])

    @invariant()
    def posterior_is_that_of_the_history(self):
        counts = np.zeros((len(ARMS), 2))
        for _, arm, reward, trials, repeats, _, period in self.rows:
            weight = repeats * self.discount ** (self.periods - 1 - period)
            counts[ARMS.index(arm)] += weight * np.array([reward, trials - reward])
        if (live := self.twin._learner.posterior) is not None:
            p, absorbed = live.engine.absorbed_likelihood(live.state)
            expected = np.log(p) @ counts[:, 0] + np.log1p(-p) @ counts[:, 1]
            np.testing.assert_allclose(np.diff(absorbed), np.diff(expected), atol=1e-6)

    def teardown(self):
        self.folder.cleanup()


@pytest.mark.parametrize("inference", ["conjugate", pytest.param("mcmc", marks=pytest.mark.slow)])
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
