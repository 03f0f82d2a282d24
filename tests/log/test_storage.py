"""Saving and loading."""

import contextlib
import signal
import subprocess
import sys
import time

import h5py
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from helpers import ARM, assert_mean, both_paths, build, draws_of, frequencies

import bayesbandit as bb


@pytest.fixture
def path(tmp_path):
    return tmp_path / "bandit.nc"


def play(bandit, steps):
    arms = []
    for step in steps:
        context = {"x": np.cos([step, 2 * step])} if bandit.view().problem.contexts else None
        arms.append(bandit.choose(context))
        bandit.update(arms[-1], float(step % 3 == 0), context)
    return arms


@pytest.mark.parametrize("inference", ["auto", "mcmc"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("beta_bernoulli", {}),
        ("beta_bernoulli", {"policy": bb.KLUCB(), "discount": 0.95}),
        ("normal_inverse_gamma", {"discount": 0.9}),
        ("hierarchical_gaussian", {"policy": bb.MinimumShare(bb.TopTwo(0.4), {1: 0.2})}),
        ("linear", {"context": ["x"]}),
    ],
)
def test_a_break_changes_nothing(path, inference, name, options):
    def model():
        return bb.models.linear(3, 2) if name == "linear" else getattr(bb.models, name)(3)

    whole, broken = (
        bb.Bandit(model(), inference=inference, random_seed=3, **options) for _ in "ab"
    )
    first = play(broken, range(50))
    broken.save(path)
    loaded = bb.load(path, model())
    assert first + play(loaded, range(50, 100)) == play(whole, range(100))
    assert loaded.history.equals(whole.history)
    assert repr(loaded) == repr(whole)


@pytest.mark.parametrize("inference", both_paths)
@pytest.mark.parametrize(
    "arms", [[1, "b"], ["007", "7"], ["NA", "None"], ["é", "$5 <b>"], [0.5, 2.0]]
)
def test_labels_and_an_empty_history_survive(path, inference, arms):
    model = bb.models.beta_bernoulli(arms)
    bandit = bb.Bandit(model, inference=inference, random_seed=2**100)
    bandit.save(path)
    loaded = bb.load(path, model)
    assert play(loaded, range(9)) == play(bandit, range(9))
    loaded.save(path)
    assert bb.load(path, model).history.equals(bandit.history)


def test_xarray_opens_the_history(path):
    bandit = bb.Bandit(bb.models.gaussian(["A", "B"]))
    bandit.update("B", 0.25, repeats=3)
    bandit.save(path)
    with xr.open_dataset(path) as stored:
        assert stored.attrs["format_version"] == 2
        assert stored["arm"][stored["arm_index"]].item() == "B"
        assert (stored["reward"].item(), stored["repeats"].item()) == (0.25, 3)


@pytest.mark.parametrize("inference", both_paths)
def test_another_model_rebuilds_the_posterior(path, inference):
    bandit = bb.Bandit(bb.models.gaussian(2), inference=inference, random_seed=0)
    bandit.update(0, 1.0)
    bandit.save(path)
    loaded = bb.load(path, bb.models.gaussian(2, mu=[-9, 0]))
    assert_mean(draws_of(loaded.posterior(), "mean"), [-4, 0], 2000)
    assert frequencies(loaded, 500)[0] < 0.02


def test_a_changed_potential_is_another_model(path):
    def tilted(strength):
        def body():
            pm.Normal("reward", mean := pm.Normal("mean", **ARM), **ARM)
            pm.Potential("tilt", strength * mean[0])

        return build(body, 2)

    bb.Bandit(tilted(5.0), random_seed=0).save(path)
    assert frequencies(bb.load(path, tilted(-5.0)), 500)[0] < 0.02


class First(bb.Policy):
    def probabilities(self, now):
        return np.eye(len(now.arms))[:1]


def test_own_policy_must_be_given_again(path):
    model = bb.models.gaussian(2)
    bb.Bandit(model, First()).save(path)
    with pytest.raises(bb.DataError, match="policy of your own, First"):
        bb.load(path, model)
    assert bb.load(path, model, policy=First()).choose() == 0


def edit(path, **attributes):
    with h5py.File(path, "r+") as file:
        file.attrs.update(attributes)


def flip_a_reward(path):
    path.write_bytes(path.read_bytes().replace(np.float64(0.123).tobytes(), bytes(8)))


DAMAGE = {
    "cut short": (lambda p: p.write_bytes(p.read_bytes()[:-500]), "not a whole netCDF"),
    "empty": (lambda p: p.write_bytes(b""), "not a whole netCDF"),
    "text": (lambda p: p.write_text("arm,reward"), "not a whole netCDF"),
    "changed bytes": (flip_a_reward, "not a whole netCDF"),
    "foreign": (lambda p: xr.Dataset({"a": 1}).to_netcdf(p, engine="h5netcdf"), "not written by"),
    "newer": (lambda p: edit(p, format_version=4), "version 4.*Upgrade"),
    "unknown policy": (lambda p: edit(p, policy='{"name": "os.system"}'), "damaged"),
    "bad random state": (lambda p: edit(p, random_state="{}"), "damaged"),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_bad_file_is_named(path, name):
    (damage, message), model = DAMAGE[name], bb.models.gaussian(2)
    bandit = bb.Bandit(model)
    bandit.update(0, 0.123)
    bandit.save(path)
    damage(path)
    with pytest.raises(bb.DataError, match=message):
        bb.load(path, model)


def test_any_flipped_bit_is_noticed_or_harmless(path):
    bandit = bb.Bandit(model := bb.models.gaussian(["first", "second"]))
    bandit.update("second", 0.5, id="visitor")
    bandit.save(path)
    whole, rng = path.read_bytes(), np.random.default_rng(0)
    places = [whole.index(b"visitor"), whole.index(b"second"), *range(len(whole) - 60, len(whole))]
    for place in [*places, *rng.integers(len(whole), size=300)]:
        damaged = bytearray(whole)
        damaged[place] ^= 1 << rng.integers(8)
        path.write_bytes(damaged)
        with contextlib.suppress(bb.DataError):
            assert bb.load(path, model).history.equals(bandit.history)
            assert place > len(whole) - 60


NAMES = ["arm_index", "sampler", "settled", "retired", "amendment", "row", "context_0", "outcome_1"]
NAMES += ["file", "writer", "writer_start", "file_digest", "x_axis_0", "größe", "my name", "mean"]


@pytest.mark.parametrize("name", NAMES)
def test_any_name_survives(path, name):
    def body():
        mean = pm.Normal("level", **ARM) + pm.Data(f"{name} ", 0.0)
        pm.Normal(name, mean, **ARM)
        pm.Normal("x", mean[:, None], dims=("arm", "part"))
        pm.Deterministic("expected_reward", mean, **ARM)

    model, context = build(body, 2, part=["a", "b"]), {f"{name} ": 2.0}
    bandit = bb.Bandit(model, bb.Uniform(), context=list(context), outcomes=[name, "x"])
    bandit.update("A", {name: 1.0, "x": [3, 4]}, context)
    bandit.save(path)
    assert bb.load(path, model).history.equals(bandit.history)


@pytest.mark.parametrize("name", ["period", "repeats", "id", "x_a"])
def test_a_context_with_the_name_of_another_column_is_refused(name):
    def body():
        mean = pm.Normal("level", **ARM) + pm.Data(name, 0.0)
        pm.Normal("x", mean[:, None], dims=("arm", "part"))
        pm.Deterministic("expected_reward", mean, **ARM)

    model = build(body, 2, part=["a", "b"])
    with pytest.raises(bb.ModelError, match=f"needs the name '{name}'"):
        bb.Bandit(model, context=[name], outcomes=["x"])


SAVING = """
import sys, numpy as np, bayesbandit as bb
bandit = bb.Bandit(bb.models.gaussian(2))
while True:
    bandit.update_from({"arm": np.zeros(100_000, int), "reward": np.ones(100_000)})
    bandit.save(sys.argv[1])
"""


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs POSIX signals")
@pytest.mark.slow
def test_a_kill_while_saving_leaves_a_whole_file(path):
    """The writer is frozen part way through many saves, and killed in the last."""
    model, seen = bb.models.gaussian(2), 0
    with subprocess.Popen([sys.executable, "-c", SAVING, path]) as writer:
        try:
            while seen < 8:
                assert writer.poll() is None
                if path.exists() and list(path.parent.glob(".*.tmp")):
                    time.sleep(0.003 * seen)
                    writer.send_signal(signal.SIGSTOP if seen < 7 else signal.SIGKILL)
                    rounds = len(bb.load(path, model).history)
                    assert rounds > 0 == rounds % 100_000
                    writer.send_signal(signal.SIGCONT)
                    seen += 1
                time.sleep(0.001)
        finally:
            writer.kill()
