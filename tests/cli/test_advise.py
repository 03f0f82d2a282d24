"""``advise`` as a daily job, and what it tells the person who decides."""

import json
import re
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import bayesbandit as bb
from bayesbandit.cli import main

TOTALS = "--reward clicks --trials views"


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def advise(capsys):
    def advise(*words):
        code = main(["advise", *words[0].split(), *words[1:], "--json"])
        printed = capsys.readouterr()
        return json.loads(printed.out) if code == 0 else printed.err

    return advise


def write(name, **columns):
    pd.DataFrame(columns).to_csv(name, index=False)


def column(report, name):
    return {row["arm"]: row[name] for row in report["arms"]}


def test_a_daily_job(advise):
    job = f"beta_bernoulli --state s.nc {TOTALS}"
    write("mon.csv", arm=["A", "B"], clicks=[267, 122], views=21300)
    first = advise(f"{job} mon.csv --min-share 0.1")
    assert first["verdict"]["arm"] == "A"
    assert first["conclusion"].startswith("Stop: arm A is the best")

    write("tue.csv", arm=["B", "C"], clicks=[1, 0], views=[100, 2])
    second, retried = (advise(f"{job} mon.csv tue.csv") for _ in range(2))
    assert column(second, "pulls") == {"A": 21300, "B": 21400, "C": 2}
    assert "New in the experiment: arm 'C'." in second["news"]
    assert (second["verdict"]["stop"], second["policy"]) == (False, first["policy"])
    assert "'C' leads by its prior" in second["conclusion"]
    assert column(retried, "mean") == column(second, "mean")
    assert retried["news"] == [
        f"{d}.csv is already counted, and was skipped." for d in ("mon", "tue")
    ]

    advise(f"{job} tue.csv --retire C")
    last = advise(job)
    assert (last["retired"], last["verdict"]["arm"]) == (["C"], "A")
    assert column(last, "next_share") == pytest.approx({"A": 0.9, "B": 0.1, "C": 0})
    model = bb.models.beta_bernoulli(["A", "B", "C"])
    assert len({tuple(bb.load("s.nc", model).assign(200)["arm"]) for _ in range(2)}) == 2


def test_a_run_that_fails_leaves_the_state_alone(advise):
    job = f"beta_bernoulli --state s.nc {TOTALS} --logs new"
    for name, arms, clicks in [
        ("mon", "AB", 5),
        ("tue", "AB", 6),
        ("bad", "AB", 99),
        ("a", "aB", 7),
    ]:
        write(f"{name}.csv", arm=list(arms), clicks=clicks, views=50)
    advise(f"{job} mon.csv")
    before = Path("s.nc").read_bytes()
    assert "Row 2 of bad.csv" in advise(f"{job} tue.csv bad.csv")
    assert "'a' looks like 'A'" in advise(f"{job} a.csv")
    assert "--control" in advise(f"{job} tue.csv --control Z")
    assert Path("s.nc").read_bytes() == before


@pytest.mark.slow
def test_a_cumulative_export_amends_its_rows(advise):
    job = "beta_bernoulli --state s.nc --id user"
    write("mon.csv", user=[1, 2], arm=["A", "B"], reward=[0, 0])
    write("tue.csv", user=[1, 2, 3], arm=["A", "B", "B"], reward=[1, 0, 0])
    for logs in ("mon.csv", "tue.csv", "mon.csv"):
        found = advise(f"{job} {logs}")
    assert column(found, "mean") == pytest.approx({"A": 2 / 3, "B": 1 / 4})


def test_a_cost_from_totals_against_a_control(advise):
    write("t.csv", arm=["old", "new"], n=400, seconds=[2.0, 1.5], sd=0.8)
    found = advise(
        "normal_inverse_gamma t.csv --trials n --mean seconds --sd sd --minimize --control old "
        "--set mu=0 --set kappa=1 --set alpha=3 --set beta=2"
    )
    new = found["arms"][1]
    assert (found["verdict"]["arm"], found["metric"]) == ("new", "seconds")
    assert (new["observed"], new["mean"]) == pytest.approx((1.5, 1.5 * 400 / 401))
    assert new["eti89_lb"] < new["mean"] < new["eti89_ub"]
    assert (new["lift"], new["difference"]) == pytest.approx((-0.25, -0.5), abs=0.005)
    assert new["prob_beats_control"] > 0.99


def test_a_state_remembers_that_lower_is_better(advise):
    write("t.csv", arm=["A", "B"], clicks=[90, 30], views=1000)
    advise(f"beta_bernoulli t.csv {TOTALS} --minimize --state s.nc")
    found = advise("beta_bernoulli --state s.nc")
    assert (found["minimize"], found["verdict"]["arm"]) == (True, "B")
    model = bb.models.beta_bernoulli(["A", "B"])
    served = bb.load("s.nc", model)
    assert served.verdict(1e-4).arm == served.with_model(model).verdict(1e-4).arm == "B"
    assert served.summary()["observed"].tolist() == [0.09, 0.03]
    assert bb.plots.prior_posterior(served).axes[-1].dataLim.xmin > 0
    plt.close("all")


@pytest.mark.slow
def test_minimize_reverses_a_written_value(advise):
    write("r.csv", arm=["A", "B"] * 20, reward=[4, 0] * 20)
    found = advise("dirichlet_categorical r.csv --minimize")
    assert found["best_arm"] == "B"
    # Each is a mean of at least 3,000 draws, whose standard deviation is 0.2.
    assert column(found, "mean") == pytest.approx({"A": 4.6, "B": 1.4}, abs=4.5 * 0.2 / 3000**0.5)


def test_segments_by_their_labels_and_a_new_one(advise):
    job = f"segmented --state s.nc {TOTALS} --context segment=zone --by zone --report p.html"
    write(
        "mon.csv", arm=list("ABAB"), zone=["n", "n", "s", "s"], clicks=[90, 30, 31, 95], views=999
    )
    write("tue.csv", arm=list("AB"), zone="<e>", clicks=[5, 6], views=99)
    assert advise(f"{job} mon.csv")["verdict"]["stop"]
    found = advise(f"{job} tue.csv")
    winners = {own["segment"]["segment"]: own["verdict"]["arm"] for own in found["segments"]}
    assert (winners, found["verdict"]["stop"]) == ({"n": "A", "s": "B", "<e>": None}, False)
    assert column(found["segments"][2], "pulls") == {"A": 99, "B": 99}
    served = bb.load("s.nc", bb.models.segmented(["A", "B"], list(winners)))
    assert {zone: served.verdict(context={"segment": zone}).arm for zone in winners} == winners
    assert "<h2>zone = &lt;e&gt;</h2>" in Path("p.html").read_text("utf-8")


@pytest.mark.slow
def test_several_outcomes_under_other_names(advise):
    bought = np.arange(200) % 5 == 0
    spend = np.where(bought, np.random.default_rng(0).lognormal(2, 0.5, 200), np.nan)
    write("o.csv", arm=["A", "B"] * 100, sale=1 * bought, spend=spend)
    found = advise("bought_then_spent o.csv --outcome bought=sale --outcome spend")
    assert column(found, "pulls") == {"A": 100, "B": 100}
    for row in found["arms"]:
        assert row["eti89_lb"] < np.nansum(spend) / 200 < row["eti89_ub"]


@pytest.mark.slow
def test_a_misfit_is_the_headline(advise):
    sales = np.random.default_rng(0).normal([500_000, 520_000], 30_000, (100, 2)).ravel()
    write("s.csv", arm=["A", "B"] * 100, reward=sales)
    found = advise("gaussian s.csv --report p.html")
    assert found["conclusion"].startswith("No verdict")
    assert (found["verdict"]["arm"], found["diagnostics"]["ok"]) == (None, False)
    assert "<h1>No verdict" in Path("p.html").read_text("utf-8")


def test_a_verdict_is_for_the_population_and_says_whom_it_does_not_suit(advise):
    rng = np.random.default_rng(0)
    arm, x = rng.choice(["A", "B"], 600), rng.uniform(-1, 3, 600)
    write("x.csv", arm=arm, x=x, reward=rng.normal(x * (arm == "A")))
    found = advise("linear x.csv --context x --seed 0")
    assert found["conclusion"].startswith("Stop: arm A")
    assert column(found, "mean")["A"] == pytest.approx(x.mean(), abs=4.5 * np.sqrt(3 / 7 / 300))
    share = int(re.search(r"In (\d+)% of them", found["scope"])[1]) / 100
    assert share == pytest.approx(np.mean(x < 0), abs=4.5 * np.sqrt(0.25 * 0.75 / 256))


def test_the_default_tolerance_is_not_fooled_by_a_large_value(advise):
    write("u.csv", arm=["A", "B"], clicks=[9990, 9992], views=10_000)
    job = f"beta_bernoulli u.csv {TOTALS}"
    assert advise(job)["conclusion"].startswith("Keep going")
    assert advise(f"{job} --tolerance 0.001")["conclusion"].startswith("Stop: arm B is good enough")


@pytest.mark.slow
def test_a_formula_with_a_state(advise):
    pytest.importorskip("bambi")
    rng = np.random.default_rng(0)
    for name, arms in [("mon", ["A", "B"]), ("tue", ["A", "B", "C"])]:
        email, zone = rng.choice(arms, 600), rng.choice(["n", "s"], 600)
        age = rng.normal(40, 10, 600)
        spend = rng.normal(
            100 + 10 * ((email == "A") == (zone == "n")) + age / 10 - 20 * (email == "C"), 5
        )
        write(f"{name}.csv", email=email, zone=zone, age=age, spend=spend)
        found = advise(
            "--family gaussian --arm email --by zone --state s.nc --logs new",
            "spend ~ email * zone + scale(age)",
            f"{name}.csv",
        )
    assert [own["verdict"]["arm"] for own in found["segments"]] == ["A", "B"]
    assert (found["rounds"], found["news"][0]) == (1200, "New in the experiment: arm 'C'.")


@pytest.mark.slow
def test_a_moving_level_turns_the_pooled_counts_around(advise):
    days = "arm,reward,n,day\nA,400,10000,1 Mar 2024\nB,35,1000,1 Mar 2024\n"
    Path("log.csv").write_text(days + "A,80,1000,2 Mar 2024\nB,700,10000,2 Mar 2024\n")
    pooled, moving = (
        advise(f"{model} log.csv --trials n --time day")
        for model in ("beta_bernoulli", "drifting_rates")
    )
    assert (pooled["best_arm"], pooled["verdict"]["kind"]) == ("B", "blocked")
    assert (moving["best_arm"], moving["diagnostics"]["ok"]) == ("A", True)


@pytest.mark.parametrize(
    ("logs", "later"),
    [
        ("new", "A,3,10,2024-03-08\nB,1,10,2024-03-08"),
        ("cumulative", "A,5,20,2024-03-08\nB,5,20,2024-03-08"),
        (
            "cumulative",
            "A,2,10,2024-03-01\nB,4,10,2024-03-01\nA,3,10,2024-03-08\nB,1,10,2024-03-08",
        ),
    ],
)
@pytest.mark.parametrize("model", ["beta_bernoulli", "drifting_gaussian"])
def test_a_job_remembers_its_clock(advise, model, logs, later):
    Path("a.csv").write_text("arm,reward,n,day\nA,2,10,2024-03-01\nB,4,10,2024-03-01")
    Path("b.csv").write_text(f"arm,reward,n,day\n{later}")
    advise(f"{model} a.csv --trials n --time day --period 1W --logs {logs} --state s.nc")
    advise(f"{model} b.csv --state s.nc")
    history = bb.load("s.nc", getattr(bb.models, model)(["A", "B"])).history
    sums = history.eval("reward * repeats").groupby([history["period"], history["arm"]]).sum()
    assert sums.round(9).to_dict() == {(0, "A"): 2, (0, "B"): 4, (1, "A"): 3, (1, "B"): 1}
    assert main(f"advise {model} --state s.nc --period 1D".split()) == 1
