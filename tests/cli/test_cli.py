"""The command line, and the page that it writes."""

import html
import json
import os
import shutil
import subprocess
import sys
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from bayesbandit.cli import main

LABELS = ["<b>bold</b>", "$5 off, $10 off", "<script>document.title='run'</script>"]
MODEL_FILE = """
import pymc as pm

def clicks(arms, beta=1):
    print("Users' files may print.")
    with pm.Model(coords={"arm": arms}) as model:
        pm.Bernoulli("reward", pm.Beta("p", 1, beta, dims="arm"), dims="arm")
    return model

def broken(arms):
    return 1 / 0
"""


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(MODEL_FILE)
    (tmp_path / "totals.csv").write_text("version,clicks,views\n007,1,1\n7,0,0\n")
    (tmp_path / "summed.csv").write_text("arm,reward\nA,1\nB,2\nGrand Total,3\n")
    log = pd.DataFrame({"arm": LABELS * 10, "reward": [1, 0, 0] * 10, "age": range(30)})
    log.to_csv(tmp_path / "log.csv", index=False)


@pytest.fixture
def report(capsys):
    def report(*words):
        assert main([*" ".join(words).split(), "--json", "--seed", "1"]) == 0
        return json.loads(capsys.readouterr().out)

    return report


def test_help_does_not_import_pymc():
    command = [sys.executable, "-X", "importtime", "-m", "bayesbandit", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "advise" in result.stdout
    assert "pymc" not in result.stderr


def test_run_needs_no_further_arguments(capsys):
    assert main(["run", "hierarchical"]) == 0
    printed = capsys.readouterr()
    for part in ("The regret was", "prob_best", "R-hat", "H(P₀) = 1.6", "entropy bound", "mcmc"):
        assert part in printed.out
    assert "100%" in printed.err


@pytest.mark.parametrize("model", ["logistic", "mine.py:clicks"])
def test_run_is_repeatable(report, model):
    first = report("run", model, "--horizon 50 --arms 3")
    assert first == report("run", model, "--horizon 50 --arms 3")
    assert (first["rounds"], len(first["arms"]), first["diagnostics"]["ok"]) == (50, 3, True)


def test_run_a_study_in_another_world(report):
    found = report(
        "run gaussian --set mu=-3 --world gaussian --policy thompson ucb:delta=0.1",
        "--replications 20 --horizon 100 --output study.nc --report study.html",
    )
    regret = xr.load_dataset("study.nc")["regret"].isel(world=0, t=-1).mean("replication")
    assert [row["regret"] for row in found["study"]] == pytest.approx(regret.values)
    assert not found["bounds"]["entropy"]["applies"]


def test_gittins_takes_the_horizon_of_the_run(report):
    assert report("run gaussian --policy gittins --horizon 20")["policy"] == "Gittins(horizon=20)"


def test_advise_on_totals(report):
    found = report("advise mine.py:clicks totals.csv --arm version --reward clicks --trials views")
    assert found["prob_best"] == pytest.approx({"007": 2 / 3, "7": 1 / 3}, abs=1e-3)
    assert [arm["next_share"] for arm in found["arms"]] == list(found["prob_best"].values())


def test_advise_with_a_context_and_a_floor(report):
    found = report("advise logistic log.csv --context x=age --min-share 0.1")
    # At an age of 0, one context of the 30, the model makes the arms equal.
    shares = (29 * np.array([0.8, 0.1, 0.1]) + 1 / 3) / 30
    assert [arm["next_share"] for arm in found["arms"]] == pytest.approx(shares)


def test_upworthy_known_answer(report, data_folder):
    table = pd.read_csv(data_folder / "upworthy.csv")
    table[table["test_id"] == "52e04aed17c9b060d200000a"].to_csv("test.csv")
    columns = "test.csv --reward clicks --trials impressions"
    found = report("advise beta_bernoulli", columns)
    expected = [0.020, 0.099, 0.065, 0.001, 0.428, 0.387]
    assert found["inference"] == "conjugate"
    assert list(found["prob_best"].values()) == pytest.approx(expected, abs=0.01)
    assert report("advise hierarchical", columns)["diagnostics"]["ok"]


@pytest.mark.slow
def test_open_bandit_known_answer(report, data_folder):
    shutil.copy(data_folder / "obd_random.csv.gz", ".")
    columns = "obd_random.csv.gz --arm item_id --reward click"
    leaders = pd.Series(report("advise beta_bernoulli", columns)["prob_best"]).nlargest(3)
    assert leaders.to_dict() == pytest.approx({"49": 0.182, "53": 0.102, "58": 0.080}, abs=0.01)
    assert report("advise hierarchical", columns)["diagnostics"]["ok"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("run nonesuch", "Unknown model 'nonesuch'"),
        ("run absent.py:f", "no file absent.py"),
        ("run mine.py:other", "defines no 'other'"),
        ("run mine.py:broken", "ZeroDivisionError"),
        ("run gaussian --policy ucb1", "unbounded"),
        ("run gaussian --policy best", "Unknown policy"),
        ("run gaussian --set width=1", "width"),
        ("run gaussian --horizon 0", "--horizon"),
        ("run beta_bernoulli --world gaussian --no-progress", "is impossible for arm"),
        ("advise gaussian log.csv --policy gittins", "gittins:horizon=1000"),
        ("advise gaussian absent.csv", "no file absent.csv"),
        ("advise gaussian totals.csv", "no column 'arm'"),
        ("advise gaussian summed.csv", "Row 4 of summed.csv: It is the sum of other rows"),
        ("advise logistic log.csv", "--context"),
        ("advise gaussian log.csv --report log.csv", "file of its own"),
        ("advise gaussian log.csv --state log.csv", "file of its own"),
        ("advise gaussian log.csv --state totals.csv", "totals.csv"),
        ("advise gaussian --state new.nc", "Give a LOG"),
        ("advise gaussian log.csv --control Z", "--control names 'Z'"),
        ("advise gaussian log.csv --retire Z", "--retire names 'Z'"),
        ("advise gaussian log.csv --mean age", "need --trials"),
        ("advise gaussian log.csv --tolerance 0", "--tolerance"),
        ("advise gaussian log.csv --family gaussian", "goes with a formula"),
        ("advise reward~arm log.csv", "needs --family"),
    ],
)
def test_a_mistake_gets_one_line(capsys, words, cause):
    assert main(words.split()) == 1
    printed = capsys.readouterr()
    assert not printed.out
    assert cause in printed.err
    assert printed.err.count("\n") == 1


def test_a_no_break_space_makes_no_second_arm(report, tmp_path):
    (tmp_path / "pasted.csv").write_text("arm,reward\nA b,1\nA\xa0b,1\nC,0\n", "utf-8")
    arms = report("advise beta_bernoulli pasted.csv")["arms"]
    assert {arm["arm"]: arm["pulls"] for arm in arms} == {"A b": 2, "C": 1}


def test_the_page_keeps_labels_as_text(report, tmp_path):
    report("advise beta_bernoulli log.csv --report page.html")
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;bold&lt;/b&gt; is the best" in page
    assert page.count('src="data:image/png') == page.count("src=") == 4
    assert not any(part in page for part in ("<b>", "<script", "href=", "http"))


@pytest.mark.parametrize(
    ("rows", "n_untried"),
    [("A,5,90,1\nB,9,90,1\nA,6,90,2\nB,8,90,2", 1), ("A,5,90,1\nB,9,90,1\nA,0,0,2", 3)],
)
def test_the_page_says_which_doubts_were_not_tried(report, tmp_path, rows, n_untried):
    (tmp_path / "days.csv").write_text(f"arm,reward,n,day\n{rows}\n")
    job = "advise beta_bernoulli days.csv --trials n --time day --report page.html"
    report(job)
    assert (tmp_path / "page.html").read_text("utf-8").count("Not tried") == n_untried
    report(job, "--retire A")
    assert "No sign of it" not in (tmp_path / "page.html").read_text("utf-8")


# A frame has the width that it is given, where a window has a least one.
FRAMED = """<iframe style="width:{}px;border:0" srcdoc="{}" onload="
const page = this.contentDocument, root = page.documentElement;
const facts = {{overflow: root.scrollWidth - root.clientWidth, text: page.body.innerText}};
page.querySelector('body > details').open = true;
facts.unfolded = page.body.innerText;
facts.overflow += root.scrollWidth - root.clientWidth;
facts.images = [...page.images].map(image => image.naturalWidth);
document.body.textContent = encodeURIComponent(JSON.stringify(facts))"></iframe>"""


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed.")
@pytest.mark.parametrize("width", [360, 1280])
def test_the_page_in_a_browser(report, tmp_path, width):
    log = {"arm": LABELS * 2, "response": [90, 60, 70, 190, 160, 170], "harm": 30, "n": 300}
    pd.DataFrame(log | {"day": ["2024-03-01"] * 3 + ["2024-03-02"] * 3}).to_csv("trial.csv")
    report("advise efficacy_toxicity trial.csv --trials n --time day --report page.html")
    page = html.escape((tmp_path / "page.html").read_text(encoding="utf-8"))
    (tmp_path / "frame.html").write_text(
        '<meta charset="utf-8">' + FRAMED.format(width, page), "utf-8"
    )
    flags = "--headless --disable-gpu --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --dump-dom"
    flags += " --no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = ["chromium", *flags.split(), f"--user-data-dir={tmp_path / 'profile'}"]
    shown = subprocess.run(
        [*command, (tmp_path / "frame.html").as_uri()], capture_output=True, text=True, timeout=120
    ).stdout
    facts = json.loads(unquote(shown.partition("<body>")[2].partition("</body>")[0]))
    assert facts["overflow"] == 0
    assert all(facts["images"])
    for part in "<b>bold</b>", "Values by period", "seems to have moved", "over 99%":
        assert part in facts["text"]
    assert ("H(P₀)" in facts["text"], "H(P₀)" in facts["unfolded"]) == (False, True)
