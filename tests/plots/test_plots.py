"""Plots draw the numbers that they claim to, and labels stay text."""

from functools import partial

import matplotlib.pyplot as plt
import numpy as np
import pytest
from helpers import simulate
from matplotlib.text import Text

import bayesbandit as bb
from bayesbandit import plots

# Matplotlib fails on the first if it takes it for mathematics, and hides the second from legends.
LABELS = [r"$\5 off, $10 off", "_<b>"]


@pytest.fixture(autouse=True)
def _close():
    yield
    plt.close("all")


def texts(figure):
    figure.canvas.draw()
    return " ".join(text.get_text() for text in figure.findobj(Text)).replace(r"\$", "$")


@pytest.fixture(scope="module", params=[2, 80])
def bandit(request):
    arms = LABELS + list(range(request.param - 2))
    bandit = bb.Bandit(bb.models.beta_bernoulli([str(arm) for arm in arms]), random_seed=0)
    for _ in range(300):
        bandit.update(arm := bandit.choose(), arm in LABELS)
    return bandit


@pytest.fixture(scope="module")
def study():
    model = bb.models.gaussian(3)
    agents = dict(zip(LABELS, [model, bb.models.gaussian(3, -3)], strict=True))
    worlds = {"own": model, "wide": bb.models.gaussian(3, 0, 3)}
    return simulate(agents, worlds, horizon=40, replications=40, record=True)


@pytest.mark.parametrize("plot", [plots.allocation, plots.prob_best, plots.prior_posterior])
def test_arm_labels_stay_text(bandit, plot):
    shown = texts(plot(bandit))
    assert all(label in shown for label in LABELS)


def test_entropy_falls_from_the_prior_entropy(bandit):
    line = plots.entropy(bandit).axes[0].lines[0].get_ydata()
    assert line[0] == pytest.approx(np.log(len(bandit.arms)), abs=1e-3)
    assert line[-1] == pytest.approx(bandit.entropy(), abs=0.1)


@pytest.mark.parametrize("plot", [plots.regret, plots.heatmap, plots.ranks, plots.entropy])
@pytest.mark.parametrize("part", [{}, {"world": "own"}, {"world": "own", "agent": LABELS[0]}])
def test_agent_labels_stay_text(study, plot, part):
    assert LABELS[0] in texts(plot(study.sel(part)))


def test_regret_draws_the_means_and_only_the_bound_that_applies(study):
    own, wide = plots.regret(study).axes
    assert (len(own.lines), len(wide.lines)) == (3, 2)
    np.testing.assert_allclose(wide.lines[1].get_ydata(), study["regret"][1, 1].mean("replication"))
    np.testing.assert_allclose(own.lines[2].get_ydata(), study["regret_bound"][0, 0, 0])


def test_heatmap_of_a_sweep():
    make = partial(bb.models.gaussian, 2)
    agents, worlds = bb.studies.Sweep(make, mu=[0, 1, 2]), bb.studies.Sweep(make, sigma=[1, 2])
    study = simulate(agents, worlds, horizon=20, replications=5)
    expected = study["regret"].isel(t=-1).mean("replication").squeeze().transpose("agent_mu", ...)
    np.testing.assert_allclose(plots.heatmap(study).axes[0].images[0].get_array(), expected)


def test_notebook_html_is_escaped(bandit):
    assert "_&lt;b&gt;" in bandit._repr_html_()
    assert "No problems found" in bandit.diagnose()._repr_html_()


def test_regret_against_a_baseline_has_the_band_of_the_paired_differences(study):
    ax = plots.regret(study.sel(world="own"), baseline=LABELS[0]).axes[0]
    row = bb.studies.summarize(study, LABELS[0]).loc["own", LABELS[1]]
    assert [line.get_ydata()[-1] for line in ax.lines] == pytest.approx([0, row["difference"]])
    band = ax.collections[1].get_paths()[0].vertices
    top = band[band[:, 0] == 40, 1].max()
    assert top == pytest.approx(row["difference_ub"], rel=0.02)
    assert LABELS[0] in ax.get_ylabel().replace(r"\$", "$")
    assert texts(ax.figure)


def test_a_vacuous_bound_does_not_stretch_the_axis():
    model = bb.models.beta_bernoulli(3, 1, 500)
    study = simulate(model, model, horizon=100, replications=40)
    final = study["regret"].isel(t=-1).mean()
    assert study["regret_bound"].isel(t=-1).min() > 30 * final
    [ax] = plots.regret(study).axes
    assert ax.get_yscale() == "linear"
    assert ax.get_ylim()[1] < 2 * final


def test_regret_adds_up_over_episodes():
    model = bb.models.hierarchical_gaussian(3)
    study = simulate(model, model, episodes=4, shared="level", horizon=9, replications=5)
    [line] = plots.regret(study).axes[0].lines
    assert line.get_xdata().tolist() == [1, 2, 3, 4]
    assert line.get_ydata()[-1] == pytest.approx(bb.studies.summarize(study)["regret"].item())
    assert "4 episodes" in texts(plots.heatmap(study))
