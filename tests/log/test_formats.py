"""Files of every format version open whole. Each fixture was written by the code of its day."""

import shutil
from pathlib import Path

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from helpers import ARM, assert_mean, both_paths, build, draws_of

import bayesbandit as bb

FIXTURES = Path(__file__).parent / "fixtures"
VERSIONS = [1, 2]


@pytest.mark.parametrize("inference", both_paths)
def test_format_version_1_opens(inference):
    model = bb.models.linear(["control", "007"], ["age", "income"])
    bandit = bb.load(FIXTURES / f"format-1-{inference}.nc", model)
    assert bandit.inference == inference
    assert bandit.policy == bb.MinimumShare(bb.Thompson(), {"control": 0.1})
    assert bandit.history.to_dict("list") == {
        "arm": ["control", "007"],
        "reward": [1.5, -0.5],
        "repeats": [2, 1],
        "period": [0, 1],
        "age": [1.0, 0.0],
        "income": [0.0, 1.0],
    }
    # Its discount of 0.5 leaves the first row a weight of 1.
    assert_mean(draws_of(bandit.posterior(), "weights"), [[0.75, 0], [0, -0.25]], 2000)
    assert bandit.diagnose().ok


def test_format_version_3_opens_with_its_clock():
    bandit = bb.load(
        FIXTURES / "format-3-times.nc", bb.models.drifting_gaussian(["A", "B"], step=1)
    )
    history = bandit.history
    assert history["period"].tolist() == [2, 0]
    assert history["time"].astype(str).tolist() == [
        "2025-03-03 13:30:00+00:00",
        "2025-03-03 01:00:00+00:00",
    ]
    # Periods are six hours long, and the present is the fourth. A had variance 3 at its reward.
    draws = draws_of(bandit.posterior(), "expected_reward")
    assert_mean(draws, [0.75 * 2, 0.5 * -1], 4000)
    assert_mean((draws - [1.5, -0.5]) ** 2, [0.75 + 1, 0.5 + 3], 4000)


def visits(countries=("DE", "US")):
    def body():
        rate = pm.Gamma("rate", 2, 1, dims=("country", "arm"))
        pm.Poisson("reward", rate[pm.Data("segment", np.int64(0))] * pm.Data("days", 1.0), **ARM)

    return build(body, [1, "b"], country=countries)


@pytest.mark.parametrize("version", VERSIONS)
def test_an_unseeded_bandit_with_segments_opens_and_saves_again(tmp_path, version):
    path = shutil.copy(FIXTURES / f"format-{version}-segments.nc", tmp_path)
    bandit, other = bb.load(path, visits()), bb.load(path, visits())
    assert bandit.policy == bb.TopTwo(0.3)
    expected = {
        "arm": [1, "b"],
        "reward": [3, 0],
        "repeats": [4, 1],
        "period": [0, 2],
        "segment": ["US", "DE"],
        "days": [0.5, 2],
    }
    assert bandit.history.to_dict("list") == expected
    assert_mean(draws_of(bandit.posterior(), "rate"), [[2, 2 / 3], [14 / 3, 2]], 1500)
    context = {"segment": 0, "days": 1.0}
    assert not bandit.assign(100, context).equals(other.assign(100, context))
    bandit.save(path)
    assert xr.load_dataset(path).attrs["format_version"] == VERSIONS[-1]
    moved = bb.load(path, visits(["US", "DE"]))
    assert moved.history.to_dict("list") == expected
    assert moved.view().log["contexts"][:, 0].tolist() == [0, 1]


@pytest.mark.parametrize("version", VERSIONS)
def test_a_seeded_bandit_makes_the_choices_that_its_writer_went_on_to_make(version):
    bandit = bb.load(FIXTURES / f"format-{version}-seeded.nc", bb.models.beta_bernoulli(3))
    assert "".join(str(bandit.choose()) for _ in range(24)) == "221110111222222201201220"


def extended(tmp_path, **variables):
    stored = xr.load_dataset(FIXTURES / "format-2-segments.nc")
    stored.assign(variables).to_netcdf(tmp_path / "bandit.nc", engine="h5netcdf")
    return tmp_path / "bandit.nc"


def test_ids_and_propensities_survive_new_rows_and_another_save(tmp_path):
    path = extended(tmp_path, id=("row", ["u1", "a longer id"]), propensity=("row", [0.25, 0.5]))
    bandit = bb.load(path, visits())
    bandit.update(1, 2, {"segment": 0, "days": 1.0})
    bandit.save(path)
    history = bb.load(path, visits()).history
    assert history["id"].tolist() == ["u1", "a longer id", ""]
    np.testing.assert_array_equal(history["propensity"], [0.25, 0.5, np.nan])


def test_format_version_2_keeps_outcomes_ids_and_retired_arms():
    model = bb.models.bought_then_spent(["A", "B", "C"])
    bandit = bb.load(FIXTURES / "format-2-outcomes.nc", model)
    assert bandit.retired == ["C"]
    assert bandit.history.fillna(-1).to_dict("list") == {
        "arm": ["A", "B"],
        "bought": [1, 1],
        "spend": [12.5, 30],
        "repeats": [1, 1],
        "period": [0, 1],
        "id": ["007", "8"],
        "propensity": [0.5, -1],
    }
    bandit.update("A", {"bought": 0, "spend": None}, id="007")
    assert bandit.history["bought"].tolist() == [0, 1]


def test_format_version_2_keeps_totals():
    bandit = bb.load(FIXTURES / "format-2-totals.nc", bb.models.normal_inverse_gamma(["A", "B"]))
    assert bandit.history[["trials", "mean", "sd"]][:2].values.tolist() == [
        [30, 1, 2],
        [25, 1.5, 1],
    ]
    # The prior mean of 0 is worth one round, and B has one more reward of 3.
    np.testing.assert_allclose(bandit.summary()["mean"], [30 / 31, (37.5 + 3) / 27])
