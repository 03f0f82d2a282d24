"""A checkpoint is reused only for the same work, wherever in the code a change hides."""

import os
import subprocess
import sys
from types import ModuleType

import numba
import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import xarray as xr
from helpers import ARM, build, simulate
from scipy import stats

import bayesbandit as bb
from bayesbandit.model.problem import read_model
from bayesbandit.model.reading.identity import model_digest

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


def rarely_noisy(changed):
    mu = pm.Normal("mu", **ARM)
    pm.Normal("reward", mu, pt.where(mu > 2.5, 100.0 if changed else 1.0, 1.0), **ARM)


def by_a_rare_part_of_the_world(changed, monkeypatch):
    return {"agents": MODEL, "worlds": build(lambda: rarely_noisy(changed))}


def by_a_rare_part_of_the_agent(changed, monkeypatch):
    def body():
        mu = pm.Normal("mu", **ARM)
        pm.Normal("reward", mu, **ARM)
        pm.Deterministic("expected_reward", pt.minimum(mu, 50.0 + changed), **ARM)

    return {"agents": build(body)}


CHANGES = [
    *(by_a_rare_part_of_the_world, by_a_rare_part_of_the_agent),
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


def around(location):
    pm.Normal("reward", location, **ARM)


def custom_density(changed):
    def logp(value, mu):
        return pm.logp(pm.Normal.dist(mu), value) - float(changed) * (value > 50)

    def random(mu, rng, size):
        return rng.normal(mu, size=size)

    around(pm.CustomDist("w", 0.0, logp=logp, random=random, **ARM))


def custom_draws(changed):
    limits = {"upper": np.array([50.0 + changed])}

    def random(mu, rng, size):
        return np.minimum(rng.normal(mu, size=size), limits["upper"])

    def logp(value, mu):
        return pm.logp(pm.Normal.dist(mu), value)

    around(pm.CustomDist("w", 0.0, logp=logp, random=random, **ARM))


def own_operation(changed):
    class Capped(pytensor.graph.Op):
        __props__, itypes, otypes = (), [pt.dvector], [pt.dvector]

        def perform(self, node, inputs, outputs):
            outputs[0][0] = np.minimum(inputs[0], self.cap)

    (op := Capped()).cap = 50.0 + changed
    around(pt.specify_shape(op(pm.Normal("w", **ARM)), 3))


def calling(function):
    op = pytensor.wrap_py([pt.dvector], [pt.dvector])(lambda x: function(x))
    around(pt.specify_shape(op(pm.Normal("w", **ARM)), 3))


def module_attribute(changed):
    (settings := ModuleType("settings")).cap = 50.0 + changed
    calling(lambda x: np.minimum(x, settings.cap))


def table_labels(changed):
    caps = pd.Series([50.0, 60.0], list("ba" if changed else "ab"))
    calling(lambda x: np.minimum(x, caps["a"]))


def loop(changed):
    walk = pytensor.scan(
        lambda x: pt.minimum(x, 50.0 + changed),
        outputs_info=pm.Normal("x", **ARM),
        n_steps=2,
        return_updates=False,
    )
    around(walk[-1])


def observed(changed):
    around(w := pm.Normal("w", **ARM))
    pm.Normal("past", w, observed=[0, 0, changed * 1e-12])


def labelled(changed):
    pm.modelcontext(None).add_coord("part", [*range(2000), 2000 + changed, *range(3000, 5000)])
    around(pm.Normal("w", **ARM))


def truncated(changed):
    base = (pm.Laplace if changed else pm.Logistic).dist(0, 1)
    around(pm.Truncated("w", base, lower=0, **ARM))


EDITS = [
    *(rarely_noisy, custom_density, custom_draws, own_operation, loop, observed, labelled),
    *(truncated, module_attribute, table_labels),
    lambda changed: calling(stats.norm(scale=1 + changed).cdf),
    lambda changed: calling(np.sin if changed else np.cos),
    lambda changed: calling(numba.njit(lambda x: x + changed)),
    lambda changed: around(pm.Normal("w", np.nextafter(1, 1 + changed), **ARM)),
    lambda changed: around(pm.Normal("w", pm.Data("centre", changed * 1e-12), **ARM)),
    lambda changed: around(pm.Normal("w", pytensor.shared(changed * 1e-12), **ARM)),
    lambda changed: around(pm.Normal("v" if changed else "w", **ARM)),
    lambda changed: around(pm.Normal("w", shape=(3, 3)).sum(axis=int(changed))),
    lambda changed: around(pm.Normal("w", shape=(3, 3))[:, :: 1 - 2 * changed][:, 0]),
    lambda changed: around(
        pm.HalfNormal("w", **ARM, **{"default_transform": None} if changed else {})
    ),
]


def digest_of(edit, changed):
    return model_digest(read_model(build(lambda: edit(changed))))


@pytest.mark.parametrize("edit", EDITS)
def test_models_are_compared_exactly(edit):
    assert digest_of(edit, False) == digest_of(edit, False) != digest_of(edit, True)


def test_contexts_are_part_of_a_model():
    model = contextual()
    assert model_digest(read_model(model, ["x"])) != model_digest(read_model(model, []))


def checkpointed(folder):
    world = build(lambda: rarely_noisy(False))
    return simulate(MODEL, world, horizon=20, replications=3, checkpoint=folder)


@pytest.mark.slow
def test_a_model_is_the_same_after_use_and_in_a_new_process(tmp_path):
    digests = []
    for edit in EDITS:
        bandit = bb.Bandit(build(lambda edit=edit: edit(False)))
        bandit.update(bandit.choose(), 1.0)
        digests.append(model_digest(bandit.view().problem))
    checkpointed(tmp_path)
    script = (
        "from test_checkpoints import *; checkpointed(sys.argv[1]);"
        "print(*(digest_of(edit, False) for edit in EDITS))"
    )
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONHASHSEED": "random"}
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path], env=env, text=True)
    assert printed.split() == digests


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
