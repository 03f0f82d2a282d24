"""A converted bandit does all that any other does."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from shapes import DESIGNS, PYMC, TABLE, formula_model

import bayesbandit as bb
from bayesbandit.convert.sources import convert

KNOWN_NOISE = {"priors": {"sigma": 1.0}}


def linear(formula="y ~ design * x + region", table=TABLE):
    return formula_model(formula, table, **KNOWN_NOISE)


@pytest.fixture(scope="module")
def source():
    return linear()


@pytest.fixture
def bandit(source):
    return bb.from_bambi(source, arm="design", random_seed=0)


def test_a_conjugate_regression_stays_exact_and_keeps_its_source():
    model = PYMC["beta_bernoulli"][0]()
    names = list(model.named_vars)
    bandit = bb.from_pymc(model, arm="shown", policy=bb.TopTwo(), random_seed=0)
    assert (bandit.arms, bandit.inference, bandit.policy) == (DESIGNS, "conjugate", bb.TopTwo())
    assert bandit.history["arm"].tolist() == TABLE["design"].tolist()
    totals = TABLE.groupby("shown")["bought"].agg(["sum", "count"])
    exact = stats.beta(1 + totals["sum"], 1 + totals["count"] - totals["sum"])
    assert bandit.summary()["mean"].to_numpy() == pytest.approx(exact.mean(), abs=0.003)
    assert bb.prior_entropy(bandit) == pytest.approx(np.log(3), abs=0.01)
    bandit.update(bandit.choose(), 1)
    assert list(model.named_vars) == names
    assert model["shown"].get_value().tolist() == TABLE["shown"].tolist()


def test_contexts_and_logs_are_plain_rows(bandit, tmp_path):
    assert bandit.inference == "conjugate"
    row = TABLE.iloc[3]
    forms = [row, row.to_dict(), TABLE.iloc[[3]], {"x": row["x"], "region": row["region"]}]
    assert all(bandit.prob_best(form).equals(bandit.prob_best(row)) for form in forms)
    assert bandit.assign(5, TABLE.tail()).index.equals(TABLE.tail().index)
    TABLE.head().to_csv(tmp_path / "log.csv")
    bandit.update_from(tmp_path / "log.csv")
    bandit.update(row["design"], row["y"], row)
    columns = ["design", "y", "x", "region"]
    given = pd.concat([TABLE, TABLE.head(), TABLE.iloc[[3]]], ignore_index=True)
    pd.testing.assert_frame_equal(bandit.history[columns], given[columns], check_dtype=False)
    assert len(bandit.summary({"x": 0.0}, by="region")) == 12

    with pytest.raises(bb.DataError, match=r"Unknown region 'moon'\. They are 'east', 'north'"):
        bandit.choose({"x": 0, "region": "moon"})
    with pytest.raises(bb.DataError, match="Row 1: Unknown region 'moon'"):
        bandit.update_from(TABLE.head(2).assign(region=["east", "moon"]))
    with pytest.raises(bb.DataError, match="Unknown region 1"):
        bandit.choose({"x": 0, "region": 1})
    with pytest.raises(bb.DataError, match="Unknown context 'regoin'"):
        bandit.choose({"x": 0, "regoin": "east"})


@pytest.mark.filterwarnings("ignore:DataTree.ds is deprecated")
def test_new_rows_get_bambis_own_predictions():
    """Centring, scaling, knots and contrasts all stay as the first data set them."""
    model = linear("y ~ design * bs(z, df=4) + poly(x, 2):new + scale(days) + S(year)")
    bandit = bb.from_bambi(model, arm="design", random_seed=0)
    for z in (-2.0, 4.0, 12.0):
        row = {"z": z, "x": z / 3, "new": True, "days": 7.0, "year": 2022}
        tree = bandit.posterior(row, draws=3, chains=1)
        ours = tree.posterior["expected_reward"].values
        tree["posterior"] = tree.posterior.to_dataset().drop_vars(["mu", "expected_reward"])
        rows = pd.DataFrame(row | {"design": bandit.arms})
        theirs = model.predict(tree, data=rows, inplace=False).posterior["mu"].values
        assert ours == pytest.approx(theirs)


def test_it_is_saved_pickled_and_given_other_models(bandit, tmp_path):
    bandit.update_from(TABLE.head(7))
    bandit.save(tmp_path / "state.nc")
    row = TABLE.iloc[0]
    copies = [bb.load(tmp_path / "state.nc", linear()), pickle.loads(pickle.dumps(bandit))]
    choices = [bandit.choose(row) for _ in range(20)]
    for copy in copies:
        assert copy.history.equals(bandit.history)
        assert [copy.choose(row.to_dict()) for _ in range(20)] == choices
    # The history is the truth: the other model's own rows set its priors, and add nothing.
    simpler = bandit.with_model(linear("y ~ design + x", TABLE.tail(40)))
    assert simpler.history.equals(bandit.history.drop(columns="region"))


def test_parameters_have_one_order_in_every_process(monkeypatch):
    """Bambi keeps a family's own in a set, whose order follows the process's hash seed."""
    family, layouts = pytest.importorskip("bambi").Family, []
    for order in (["nu", "sigma"], ["sigma", "nu"]):
        monkeypatch.setattr(family, "auxiliary_parameters", order)
        model = formula_model("y ~ design", family="t")
        layouts.append(list(convert(model, "design").problem.layout.shapes))
    assert layouts == [["nu", "sigma", "Intercept_centered", "design"]] * 2


def test_a_pymc_model_is_loaded_with_the_value_that_it_was_given(tmp_path):
    make, settings, _ = PYMC["bought_then_spent"]
    bandit = bb.from_pymc(make(), random_seed=0, **settings)
    assert bandit.history["spend"].isna().tolist() == (TABLE["bought"] == 0).tolist()
    bandit.update("bold", {"bought": 1, "spend": 3.0})
    bandit.save(tmp_path / "state.nc")
    assert bb.load(tmp_path / "state.nc", make()).summary().equals(bandit.summary())


def test_a_response_of_text_is_given_and_kept_by_label():
    model = formula_model("answer['yes'] ~ design", family="bernoulli")
    bandit = bb.from_bambi(model, arm="design", policy=bb.Uniform())
    bandit.update("bold", "yes")
    bandit.update("bold", 0)
    bandit.update_from(TABLE.head(3))
    answers = [*TABLE["answer"], "yes", "no", *TABLE["answer"][:3]]
    assert bandit.history["answer"].tolist() == answers
    is_success = [answer == "yes" for answer in answers]
    assert bandit.view().log.rows.reward.tolist() == is_success
    with pytest.raises(bb.DataError, match=r"Unknown answer 'maybe'\. They are 'no', 'yes'"):
        bandit.update("bold", "maybe")


def test_rows_that_bambi_drops_are_left_out_and_propensities_are_kept():
    table = TABLE.assign(x=TABLE["x"].mask(TABLE["z"] > 7), propensity=TABLE["share"])
    bandit = bb.from_bambi(
        formula_model("y ~ design + x", table, dropna=True, **KNOWN_NOISE), arm="design"
    )
    columns = ["design", "y", "x", "propensity"]
    assert bandit.history[columns].to_dict("list") == table[columns].dropna().to_dict("list")


def test_it_is_an_agent_and_a_world(source, bandit):
    agents = {
        "thompson": bandit,
        "uniform": bb.from_bambi(source, arm="design", policy=bb.Uniform()),
    }
    row = {"x": 1.5, "region": "west"}
    options = {"horizon": 20, "replications": 400, "random_seed": 0, "progressbar": False}
    study = bb.simulate(agents, bandit, contexts=pd.DataFrame([row]), **options)
    regret = study["regret"].isel(t=-1).squeeze("world")
    uniform = regret.sel(agent="uniform").values
    # The world is the posterior, so a uniform choice loses the mean of the expected losses.
    exact = 20 * bandit.summary(row)["expected_loss"].mean()
    assert uniform.mean() == pytest.approx(exact, abs=4 * uniform.std() / 20)
    assert regret.sel(agent="thompson").mean() < uniform.mean()
