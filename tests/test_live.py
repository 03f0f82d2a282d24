"""An experiment that runs for weeks: batches, late feedback, change, interruptions and threads."""

import copy
import os
import pickle
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from helpers import ARM, assert_mean, both_paths, build, draws_of, frequencies, log_of
from scipy import stats

import bayesbandit as bb
from bayesbandit.graph import program

pytestmark = pytest.mark.parametrize("inference", both_paths)


def play(bandit, n):
    arms = []
    for step in range(n):
        arms.append(bandit.choose())
        bandit.update(arms[-1], float(step % 3 == 0))
    return arms


def test_assign_with_a_table_of_contexts(inference):
    bandit = bb.Bandit(bb.models.linear(2, 2), context=["x"], inference=inference, random_seed=0)
    bandit.update(0, 1.0, {"x": [1.0, 0.0]})
    x = np.tile([[1.0, 0], [-1, 0], [0, 1]], (2000, 1))
    assigned = bandit.assign(len(x), {"x": x})
    first = np.where(assigned["arm"] == 0, assigned["propensity"], 1 - assigned["propensity"])
    assert_mean((assigned["arm"] == 0).to_numpy().reshape(-1, 3), first[:3])
    lead = stats.norm.cdf(0.5 / np.sqrt(1.5))
    np.testing.assert_allclose(first, np.tile([lead, 1 - lead, 0.5], 2000), atol=0.05)
    assert set(bandit.assign(9, {"x": x[:9]}, available=[1])["propensity"]) == {1.0}
    assert len(bandit.assign(0, {"x": x[0]})) == 0
    with pytest.raises(bb.DataError, match="shape"):
        bandit.assign(5, {"x": x[:4]})


def test_feedback_in_any_order_gives_the_same_posterior(inference):
    rng = np.random.default_rng(0)
    log = pd.DataFrame({"arm": rng.integers(3, size=60), "reward": rng.normal(size=60)})
    model = bb.models.hierarchical_gaussian(3)
    exact = bb.Bandit(model, random_seed=0)
    exact.update_from(log)
    late = bb.Bandit(model, inference=inference, random_seed=1)
    for arm, reward in log.sort_values("reward").itertuples(index=False):
        late.update(arm, reward)
    np.testing.assert_allclose(late.prob_best(), exact.prob_best(), atol=0.02)
    np.testing.assert_allclose(frequencies(late, 4000), exact.prob_best(), atol=0.04)


def test_the_same_log_twice_counts_twice(inference):
    bandit = bb.Bandit(bb.models.beta_bernoulli(["A", "B"]), inference=inference, random_seed=0)
    for _ in range(2):
        bandit.update_from(log_of(A=[1, 1, 1]))
    assert bandit.summary()["pulls"].tolist() == [6, 0]
    assert_mean(draws_of(bandit.posterior(), "p"), [7 / 8, 1 / 2], 2000)


def test_expected_loss(inference):
    bandit = bb.Bandit(bb.models.gaussian(2, [1, 0]), inference=inference, random_seed=0)
    gap = stats.norm(1, np.sqrt(2))
    expected = [gap.expect(lambda d: -d, ub=0), gap.expect(lb=0)]
    np.testing.assert_allclose(bandit.summary()["expected_loss"], expected, atol=4.5 * 1.1 / 100)


def test_a_new_arm_leaves_the_others_unchanged(inference):
    old = bb.Bandit(bb.models.beta_bernoulli(["A", "B"]), inference=inference, random_seed=0)
    old.update_from(log_of(A=[1, 1, 0], B=[0, 0]))
    new = old.with_model(bb.models.beta_bernoulli(["new", "B", "A"]))
    assert (new.inference, new.arms, old.arms) == (inference, ["new", "B", "A"], ["A", "B"])
    assert new.history.equals(old.history)
    assert_mean(draws_of(new.posterior(), "p"), [1 / 2, 1 / 4, 3 / 5], 2000)
    np.testing.assert_allclose(frequencies(new, 4000), new.prob_best(), atol=0.04)


def test_a_model_that_cannot_hold_the_history_is_refused(inference):
    bandit = bb.Bandit(bb.models.gaussian(["A", "B"]), inference=inference)
    bandit.update("B", 0.7)
    with pytest.raises(bb.DataError, match="arms 'B', which the model lacks"):
        bandit.with_model(bb.models.gaussian(["A", "C"]))
    with pytest.raises(bb.DataError, match=r"0\.7 is impossible"):
        bandit.with_model(bb.models.beta_bernoulli(["A", "B"]))


def test_a_new_context_is_not_taken_for_fixed_data(inference, tmp_path):
    bandit = bb.Bandit(bb.models.gaussian(2), inference=inference)
    bandit.update(0, 1.0)
    bandit.save(tmp_path / "bandit.nc")
    with pytest.raises(bb.ModelError, match="'x'"):
        bandit.with_model(bb.models.linear(2))
    with pytest.raises(bb.ModelError, match="'x'"):
        bb.load(tmp_path / "bandit.nc", bb.models.linear(2))


def test_fixed_data_stays_fixed_under_a_new_model(inference, tmp_path):
    def priced(arms):
        return build(
            lambda: pm.Normal("reward", pm.Normal("m", **ARM) * pm.Data("c", 2.0), **ARM), arms
        )

    bandit = bb.Bandit(priced(2), context=[], inference=inference)
    bandit.save(tmp_path / "bandit.nc")
    assert bandit.with_model(priced(3)).arms == bb.load(tmp_path / "bandit.nc", priced(3)).arms


def test_discount_weights_rows_by_period(inference):
    model = bb.models.beta_bernoulli(["A", "B"], 2, 3)
    bandit = bb.Bandit(model, discount=0.5, inference=inference, random_seed=0)
    bandit.update("A", 1, repeats=40)
    bandit.update_from(log_of(A=[0, 0], B=[1] * 8))
    bandit.update("B", 0)
    expected = [12 / 16, 6 / 10]
    assert_mean(draws_of(bandit.posterior(), "p"), expected, 2000)
    assert_mean(bandit._learner.posterior.draw_parameters(4000)[0], expected, 100)


@pytest.mark.parametrize(
    "name", ["beta_bernoulli", "gamma_poisson", "normal_inverse_gamma", "gaussian"]
)
def test_an_idle_arm_returns_to_its_prior(inference, name):
    model = getattr(bb.models, name)(2)
    bandit = bb.Bandit(model, discount=0.9, inference=inference, random_seed=0)
    bandit.update(0, 1, repeats=1000)
    for _ in range(200):
        bandit.update(1, 0)
    live = bandit._learner.situation.sample(4000)[0, :, 0]
    prior = draws_of(bb.Bandit(model, random_seed=0).posterior(), "expected_reward")[:, 0]
    assert_mean(live[:, None] < np.quantile(prior, [0.1, 0.5, 0.9]), [0.1, 0.5, 0.9], 128)
    # The idle arm may now lead by its prior. Nothing else is amiss.
    assert all("leads by its prior alone" in text for text in bandit.diagnose().problems)


@pytest.mark.parametrize("failure", [KeyboardInterrupt, MemoryError])
def test_an_interrupted_update_changes_nothing(inference, failure):
    """Fails at one line after another of the library's own code."""

    def fail_after(lines):
        def trace(frame, event, _):
            nonlocal lines
            if "bayesbandit" not in frame.f_globals.get("__name__", ""):
                return None
            # From here on the update is complete.
            is_complete = bandit._learner.settled is not settled
            if event == "line" and not is_complete and (lines := lines - 1) < 0:
                raise failure
            return trace

        return trace

    model, log = bb.models.gaussian(["A", "B"]), log_of(A=[5.0, 6.0], B=[-4.0])
    bandit, twin = (
        bb.Bandit(model, discount=0.9, inference=inference, random_seed=0) for _ in "ab"
    )
    for each in (bandit, twin):
        each.update("A", 0.5)
    copy.deepcopy(twin).update_from(log)
    lines, failures, tracer, settled = 1, 0, sys.gettrace(), bandit._learner.settled
    while bandit._log.end == (1, 1):
        sys.settrace(fail_after(lines))
        try:
            bandit.update_from(log)
        except failure:
            failures += 1
        finally:
            sys.settrace(tracer)
        lines += 1 + lines // 40
    twin.update_from(log)
    assert failures > 50
    assert bandit.history.equals(twin.history)
    assert play(bandit, 30) == play(twin, 30)


def test_threads_lose_no_update(inference):
    bandit = bb.Bandit(bb.models.beta_bernoulli(3), inference=inference, random_seed=0)

    def work(worker):
        play(bandit, 150)
        return bandit.summary()["pulls"].sum() if worker % 2 else len(bandit.assign(150))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert min(pool.map(work, range(4))) >= 150
    finally:
        sys.setswitchinterval(interval)
    history = bandit.history
    assert history["period"].tolist() == list(range(600))
    by_arm = history.groupby("arm")["reward"]
    expected = (by_arm.sum() + 1) / (by_arm.size() + 2)
    assert_mean(bandit._learner.posterior.draw_parameters(4000)[0], expected, 128)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda b: pickle.loads(pickle.dumps(b))])
def test_a_copy_goes_its_own_identical_way(inference, clone):
    bandit = bb.Bandit(bb.models.beta_bernoulli(3), inference=inference, random_seed=0)
    play(bandit, 20)
    other = clone(bandit)
    assert play(other, 100) == play(bandit, 100)


SCRIPT = """
import sys, bayesbandit as bb
model = bb.models.hierarchical_gaussian(list("xyz"))
bandit = bb.Bandit(model, inference=sys.argv[1], random_seed=5)
for step in range(100):
    print(arm := bandit.choose(), end="")
    bandit.update(arm, float(step % 3 == 0))
"""


@pytest.mark.slow
def test_a_seed_gives_the_same_choices_in_another_process(inference):
    printed = subprocess.check_output(
        [sys.executable, "-c", SCRIPT, inference],
        env=os.environ | {"PYTHONHASHSEED": "7"},
        text=True,
    )
    model = bb.models.hierarchical_gaussian(list("xyz"))
    assert printed == "".join(play(bb.Bandit(model, inference=inference, random_seed=5), 100))


@pytest.mark.slow
def test_a_long_run_compiles_nothing_and_keeps_only_its_history(inference, monkeypatch):
    model = bb.models.beta_bernoulli(3)
    play(bb.Bandit(model, inference=inference, random_seed=0), 1000)
    monkeypatch.setattr(program, "_batched_graph", lambda *_: pytest.fail("It compiled again."))
    bandit = bb.Bandit(model, inference=inference, random_seed=1)
    play(bandit, 90_000)
    tracemalloc.start()
    play(bandit, 10_000)
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < sum(column.nbytes for column in bandit._log._columns.values()) + 500_000
