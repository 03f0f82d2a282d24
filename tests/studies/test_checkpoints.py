"""A checkpoint is reused only for the same work, wherever in the code a change hides."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import xarray as xr
from helpers import ARM, build, simulate

import bayesbandit as bb

MODEL = bb.models.gaussian(list("ABC"))
BONUS = 1.0


class Optimist(bb.IndexPolicy):
    level = 0.9

    def scores(self, now):
        return now.quantile(self.level) + BONUS / (1 + now.pulls)


def by_class_attribute(changed, monkeypatch):
    monkeypatch.setattr(Optimist, "level", 0.9001 if changed else 0.9)
    return {"agents": bb.Bandit(MODEL, Optimist())}


def by_global(changed, monkeypatch):
    monkeypatch.setitem(globals(), "BONUS", 1.0 + changed)
    return {"agents": bb.Bandit(MODEL, Optimist())}


def by_closure_that_acts_late(changed, monkeypatch):
    class Late(bb.IndexPolicy):
        def scores(self, now):
            return now.mean() * (-1 if changed and now.t > 55 else 1)

    return {"agents": bb.Bandit(MODEL, Late())}


def by_scan_body(changed, monkeypatch):
    def body():
        step = pt.sin if changed else pt.tanh
        walk = pytensor.scan(
            lambda x: step(x), outputs_info=pm.Normal("x", **ARM), n_steps=2, return_updates=False
        )
        pm.Normal("reward", walk[-1], **ARM)

    return {"agents": build(body), "horizon": 6}


def contextual():
    return build(lambda: pm.Normal("reward", pm.Normal("w", **ARM) * pm.Data("x", 0.0), **ARM))


def by_late_contexts(changed, monkeypatch):
    def contexts(rng, n):
        return {"x": rng.normal(size=n) + changed * (np.arange(n) > 55)}

    return {"agents": contextual(), "worlds": contextual(), "contexts": contexts}


def by_one_row_of_a_table(changed, monkeypatch):
    x = np.r_[np.ones(100_000), 1 + changed * 1e-9]
    return {"agents": contextual(), "worlds": contextual(), "contexts": {"x": x}}


def by_history(changed, monkeypatch):
    bandit = bb.Bandit(MODEL, bb.Uniform(), inference="mcmc")
    bandit.update("A", 1.0 + changed)
    return {"agents": bandit}


CHANGES = [
    *(by_class_attribute, by_global, by_closure_that_acts_late, by_scan_body),
    *(by_late_contexts, by_one_row_of_a_table, by_history),
]


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_study_is_refused(tmp_path, monkeypatch, change):
    def study(changed):
        options = {"worlds": MODEL, "horizon": 60, "replications": 3, "checkpoint": tmp_path}
        return simulate(**options | change(changed, monkeypatch))

    xr.testing.assert_identical(study(False), study(False))
    with pytest.raises(bb.DataError, match="different study"):
        study(True)


def test_a_study_counts_the_rounds_behind_a_discounted_bandit():
    seen = []

    class Watcher(bb.IndexPolicy):
        def scores(self, now):
            seen.append((now.t, now.pulls[0].sum()))
            return now.draw()

    bandit = bb.Bandit(MODEL, Watcher(), discount=0.9)
    for _ in range(500):
        bandit.update("A", 0.0)
    simulate(bandit, MODEL, horizon=2, replications=2)
    np.testing.assert_allclose(seen, [(501, 10), (502, 10)])
