"""A daily job counts what is proven new, skips what is proven counted, and otherwise asks."""

import json
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import bayesbandit as bb
from bayesbandit.cli import commands, main

MODEL = bb.models.beta_bernoulli(["A", "B"])
TOTALS = "--reward clicks --trials views"


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def advise(capsys):
    """The report, or the refusal, which must leave the state as it was."""

    def advise(words, model="beta_bernoulli"):
        before = Path("s.nc").exists() and Path("s.nc").read_bytes()
        code = main(["advise", model, *words.split(), "--state", "s.nc", "--json"])
        printed = capsys.readouterr()
        assert not code or before == (Path("s.nc").exists() and Path("s.nc").read_bytes())
        return printed.err if code else json.loads(printed.out)

    return advise


@pytest.fixture
def count(advise, monkeypatch):
    """As ``advise``, with a report of nothing but the logs, which is most of a run's time."""

    def brief(report, arguments):
        logs = [own._asdict() for own in report.job.counts]
        return json.dumps({"rounds": report.rounds, "news": report.news, "logs": logs})

    monkeypatch.setattr(commands, "_report", brief)
    return advise


def write(name, rows, header="arm,clicks,views"):
    Path(name).write_text("\n".join([header, *rows.split()]))


def save(frame, name):
    writers = {".xlsx": frame.to_excel, ".parquet": frame.to_parquet}
    writers.get(Path(name).suffix, frame.to_csv)(name, index=False)


def asks(printed):
    return all(option in printed for option in ("--logs new", "--logs cumulative", "--id"))


def visitors(n, seed=0):
    rng = np.random.default_rng(seed)
    arm, reward = rng.choice(["A", "B"], n), rng.integers(2, size=n)
    return pd.DataFrame({"visitor": range(n), "arm": arm, "reward": reward})


@pytest.mark.parametrize("how", ["newest first", "a late conversion", "ids only now"])
def test_an_export_of_all_visitors_so_far(count, how):
    both, option = visitors(2000), "--id visitor" * (how == "ids only now")
    save(both[:1000], "mon.csv")
    both.loc[both["reward"].argmin(), "reward"] = int(how == "a late conversion")
    save(both[::-1] if how == "newest first" else both, "tue.csv")
    count("mon.csv")
    assert asks(count(f"tue.csv {option}"))
    assert count(f"tue.csv {option} --logs cumulative")["rounds"] == 2000
    history = bb.load("s.nc", MODEL).history
    assert history.value_counts(["arm", "reward"]).to_dict() == Counter(
        zip(both["arm"], both["reward"], strict=True)
    )
    assert history["period"].value_counts()[1] == (2000 if option else 1000)


@pytest.mark.parametrize(("logs", "rounds"), [("cumulative", 4000), ("new", 6000)])
def test_running_totals(count, logs, rounds):
    write("mon.csv", "A,30,1000 B,40,1000")
    write("tue.csv", "A,61,2000 B,79,2000")
    count(f"mon.csv {TOTALS}")
    assert asks(count("tue.csv"))
    found = count(f"tue.csv --logs {logs}")
    assert found["logs"] == [
        {"file": "tue.csv", "added": rounds - 2000, "replaced": 0, "repeated": 6000 - rounds}
    ]
    assert "Columns: arm from arm; trials from views; outcome reward from clicks." in found["news"]
    assert count("mon.csv tue.csv")["rounds"] == rounds
    other = "new" if logs == "cumulative" else "cumulative"
    assert f"logs are {logs}, not {other}" in count(f"tue.csv --logs {other}")


def test_a_corrected_log(count):
    write("log.csv", "A,30,1000 B,40,1000")
    count(f"log.csv {TOTALS}")
    write("log.csv", "A,31,1000 B,40,1000")
    assert asks(count("log.csv"))
    assert count("log.csv --logs cumulative")["logs"][0]["replaced"] == 1
    assert bb.load("s.nc", MODEL).summary()["mean"]["A"] == pytest.approx(32 / 1002)
    write("less.csv", "A,3,100 B,4,100")
    assert "not a later running total" in count("less.csv")


@pytest.mark.parametrize("logs", ["", "--logs new"])
def test_one_log_in_any_format_and_order(count, logs):
    log = visitors(30).assign(reward=np.random.default_rng(0).normal(size=30), paid=True)
    log["day"] = pd.Timestamp("2026-03-01")
    for i, name in enumerate(["log.csv", "log.csv.gz", "log.xlsx", "log.parquet"]):
        save(log.sample(frac=1, random_state=i), name)
        assert count(f"{name} {logs}", "gaussian")["rounds"] == 30


@pytest.mark.parametrize("time", [None, "day"])
def test_a_log_that_was_counted_in_python_is_a_retry(count, time):
    write("log.csv", "A,1,2026-03-01 B,0,2026-03-02", "arm,reward,day")
    (bandit := bb.Bandit(MODEL)).update_from("log.csv", time=time)
    bandit.save("s.nc")
    assert count(f"log.csv {'--time day' * bool(time)}")["rounds"] == 2


def test_two_days_with_the_same_rows(count):
    for name in ("09.csv", "10.csv"):
        write(name, "A,0 B,0", "arm,reward")
    count("09.csv")
    assert asks(count("10.csv"))
    assert count("10.csv --logs new")["rounds"] == count("09.csv 10.csv")["rounds"] == 4


@pytest.mark.parametrize("option", ["--id visitor", "--logs cumulative", "--logs new"])
def test_a_row_that_is_appended_during_the_read(count, monkeypatch, option):
    save(visitors(50), "log.csv")
    read_csv = pd.read_csv

    def appending(*arguments, **options):
        with open("log.csv", "a") as file:
            file.write("50,A,1\n")
        return read_csv(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(pd, "read_csv", appending)
        assert count(f"log.csv {option}")["rounds"] == 50
    found = count("log.csv")
    assert "would count twice" in found if option == "--logs new" else found["rounds"] == 51


def test_the_id_is_remembered(count):
    save(visitors(10), "mon.csv")
    save(visitors(30)[5:].assign(id=range(25)), "tue.csv")
    count("mon.csv --id visitor")
    assert "reads its id from 'visitor', not 'id'" in count("tue.csv --id id")
    save(pd.concat([visitors(10)[5:], visitors(30)[10:]]).assign(id=range(25)), "tue.csv")
    assert count("tue.csv")["logs"] == [
        {"file": "tue.csv", "added": 20, "replaced": 0, "repeated": 5}
    ]


def test_ids_that_begin_again_each_day(count):
    for day, rows in [("mon", "1,A,0 2,B,1"), ("tue", "1,B,0 2,A,1")]:
        write(f"{day}.csv", " ".join(f"{day},{row}" for row in rows.split()), "day,row,arm,reward")
    assert "Row 3 of mon.csv: The id 'mon' has the arm 'B'" in count("mon.csv --id day")
    assert "Row 2 of tue.csv: The id '1' has the arm 'B'" in count("mon.csv tue.csv --id row")
    assert count("mon.csv --id day,row")["rounds"] + 2 == count("tue.csv")["rounds"] == 4


def test_another_column_is_refused_unless_the_old_one_was_renamed(count):
    write("mon.csv", "A,30,3,1000 B,40,2,1000", "arm,clicks,orders,views")
    write("tue.csv", "A,3,1,100 B,4,0,100", "arm,clicks,orders,views")
    write("wed.csv", "A,1,100 B,4,100", "arm,taps,views")
    count(f"mon.csv {TOTALS}")
    for logs in ("", "mon.csv", "tue.csv"):
        assert "from 'clicks', not 'orders'" in count(f"{logs} --reward orders")
    assert "no column 'clicks'" in count("wed.csv")
    assert count("mon.csv wed.csv --reward taps")["rounds"] == 2200


def test_a_renamed_outcome_is_not_erased(count):
    write("mon.csv", "1,A,1,1 2,B,0,1", "id,arm,response,harm")
    write("tue.csv", "1,A,1,1 2,B,1,0", "id,arm,response,toxic")
    count("mon.csv --id id", "efficacy_toxicity")
    assert "no column 'harm'" in count("tue.csv", "efficacy_toxicity")
    count("tue.csv --outcome harm=toxic", "efficacy_toxicity")
    history = bb.load("s.nc", bb.models.efficacy_toxicity(["A", "B"])).history
    assert history["harm"].tolist() == [1, 0]


def test_a_run_with_no_log_never_writes(count):
    write("mon.csv", "A,30,1000 B,40,1000")
    count(f"mon.csv {TOTALS}")
    before = Path("s.nc").read_bytes()
    for words in ("--minimize", "--seed 1", "--min-share 0.1", "--retire A", "--policy ucb1"):
        assert count(words)["rounds"] == 2000
    assert count("--policy uniform", "hierarchical")["rounds"] == 2000
    assert Path("s.nc").read_bytes() == before


def test_the_policy_and_its_floor_are_remembered_apart(count):
    write("mon.csv", "A,30,1000 B,40,1000")
    for words in (f"{TOTALS} --policy bayesucb", "--min-share 0.1", "--policy bayesucb", ""):
        count(f"mon.csv {words}")
    assert bb.load("s.nc", MODEL).policy == bb.MinimumShare(bb.BayesUCB(), 0.1)
    assert "policy is BayesUCB" in count("mon.csv --policy thompson")
    assert "min-share is 0.1, not 0.2" in count("mon.csv --min-share 0.2")


def test_totals_count_by_their_rounds(count):
    write("mon.csv", "A,2000,1000 B,2100,1000")
    write("tue.csv", "A,20,10 B,21,10")
    count(f"mon.csv {TOTALS}", "gamma_poisson")
    assert "Since the last run: 20 more rounds." in count("tue.csv", "gamma_poisson")["news"]


@pytest.mark.parametrize("seed", range(3))
def test_running_totals_of_measurements_give_each_day_its_own(count, seed):
    rng, model = np.random.default_rng(seed), bb.models.normal_inverse_gamma(["A", "B"])
    log = visitors(90, seed).assign(reward=rng.normal(1e4, 2, 90), day=np.arange(90) // 30)
    log.loc[log["day"] == 2, "arm"] = "A"
    for day in range(3):
        totals = log[log["day"] <= day].groupby("arm")["reward"].agg(["size", "mean", "std"])
        save(totals.reset_index(), "totals.csv")
        words = "totals.csv --trials size --mean mean --sd std --logs cumulative"
        assert count(words, "normal_inverse_gamma")["rounds"] == 30 * (day + 1)
    history = bb.load("s.nc", model).history
    history["mean"] = history["mean"].fillna(history["reward"] / history["trials"])
    expected = log.groupby(["day", "arm"])["reward"].agg(["size", "mean", "std"])
    np.testing.assert_allclose(history[["trials", "mean", "sd"]], expected, rtol=1e-7)


def test_a_running_total_that_is_no_sum_of_days_replaces_them(count):
    for rows in ("A,20,10 B,30,10", "A,19,12 B,35,12", "A,21,12 B,35,12"):
        write("totals.csv", rows)
        count(f"totals.csv {TOTALS} --logs cumulative", "gamma_poisson")
    history = bb.load("s.nc", bb.models.gamma_poisson(["A", "B"])).history
    assert history[["arm", "reward", "trials", "period"]].to_numpy().tolist() == [
        ["B", 30, 10, 0],
        ["B", 5, 2, 1],
        ["A", 21, 12, 2],
    ]


def test_a_new_dose_takes_its_place_among_the_others(advise):
    write("mon.csv", "10,1.0 20,2.0 50,0.5 10,1.2", "arm,reward")
    write("tue.csv", "15,1.7 10,1.1", "arm,reward")
    advise("mon.csv", "gaussian_process")
    daily = advise("tue.csv", "gaussian_process")["arms"]
    Path("s.nc").unlink()
    write("all.csv", "10,1.0 20,2.0 50,0.5 10,1.2 15,1.7 10,1.1", "arm,reward")
    whole = advise("all.csv", "gaussian_process")["arms"]
    assert [own["arm"] for own in daily] == ["10", "15", "20", "50"]
    assert [own["mean"] for own in daily] == pytest.approx([own["mean"] for own in whole])


def test_a_log_that_release_0_2_0_counted_is_a_retry(count):
    shutil.copy(Path(__file__).parents[1] / "log" / "fixtures" / "format-2-job.nc", "s.nc")
    Path("renamed.csv").write_bytes(b"arm,clicks,views\nshort,300,10000\nlong,380,10000\n")
    assert count(f"renamed.csv {TOTALS} --logs new")["rounds"] == 20_000


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('arm,reward,note\nA,1,"x\nB,0,y\nB,1,z"\nA,0,w\n', "Row 2 of log.csv: A quote opens"),
        ("A,0\nA,1\narm,reward\nB,1\nC,0\n", "Row 1 of log.csv: It looks like data"),
        ("arm,reward\nA,1\nB,\n", "write 0"),
    ],
)
def test_no_row_vanishes_whichever_options_are_given(count, text, cause):
    Path("log.csv").write_text(text)
    assert cause in count("log.csv")
    assert cause in count("log.csv --reward reward")


@pytest.mark.slow
def test_a_response_that_is_worked_out(advise):
    spend = np.random.default_rng(0).lognormal([1, 2], 0.3, (50, 2)).ravel()
    for name, part in [("mon.csv", slice(80)), ("tue.csv", slice(80, None))]:
        save(pd.DataFrame({"arm": ["A", "B"] * 50, "spend": spend})[part], name)
        found = advise(f"{name} --family gaussian", "log(spend) ~ arm")
    observed = [own["observed"] for own in found["arms"]]
    assert observed == pytest.approx(np.log(spend).reshape(50, 2).mean(axis=0))


@pytest.mark.slow
def test_two_first_runs_at_once():
    for name, rows in [("one.csv", "A,1,10 B,2,10"), ("two.csv", "A,3,20 B,4,20")]:
        write(name, rows)
    command = [sys.executable, "-m", "bayesbandit", "advise", "beta_bernoulli", "--state", "s.nc"]
    command += [*TOTALS.split(), "--logs", "new"]
    runs = [
        subprocess.Popen([*command, log], stdout=subprocess.DEVNULL)
        for log in ("one.csv", "two.csv")
    ]
    assert [run.wait() for run in runs] == [0, 0]
    assert bb.load("s.nc", MODEL).history["repeats"].sum() == 60


@pytest.mark.parametrize(
    "seed", [*range(2), *(pytest.param(s, marks=pytest.mark.slow) for s in range(2, 30))]
)
def test_random_days_give_the_right_count_or_a_refusal(count, seed):
    """The truth is a plain list of rows. An export is true to what the job was told of it."""
    rng = np.random.default_rng(seed)
    kind = ["ids", "cumulative", "new", "undeclared"][seed % 4]
    option = {"ids": "--id visitor", "undeclared": ""}.get(kind, f"--logs {kind}")
    rows, counted, served, exports, server = [], {}, Counter(), {}, None
    n_counted = 0
    for day in range(14):
        action = rng.choice(["export", "retry", "bad", "serve"], p=[0.5, 0.2, 0.1, 0.2])
        if action == "serve" and server and kind == "new":
            server.update("A", 1)
            server.save("s.nc")
            served["A", 1] += 1
            continue
        if action == "serve" and server:
            server.save("s.nc")
            continue
        if action == "retry" and exports:
            name = rng.choice(list(exports))
        else:
            start, name = len(rows), f"day{day}"
            rows += [
                [start + i, "AB"[i % 2], int(rng.random() < 0.3)] for i in range(rng.integers(2, 9))
            ]
            if kind in ("ids", "cumulative"):
                rows[rng.integers(len(rows))][2] = 1
            is_whole = kind == "cumulative" or (kind == "undeclared" and rng.random() < 0.4)
            start = 0 if is_whole else rng.integers(start + 1) if kind == "ids" else start
            exports[name] = pd.DataFrame(rows[start:], columns=["visitor", "arm", "reward"])
        file = name + rng.choice([".csv", ".csv.gz", ".xlsx", ".parquet"])
        save(exports[name].sample(frac=1, random_state=day), file)
        write("bad.csv", "99,A,7", "visitor,arm,reward")
        is_first = not Path("s.nc").exists()
        found = count(f"{file} {'bad.csv' * (action == 'bad')} {option * (is_first or day % 2)}")
        if isinstance(found, str):
            assert action == "bad" or (kind == "undeclared" and asks(found)) or "running" in found
            # Once the state has overtaken it, nothing could tell such a log from a new day.
            if kind == "undeclared" and action != "retry":
                del exports[name]
            continue
        if found["logs"]:
            n_counted += 1
            given = {v: (arm, reward) for v, arm, reward in exports[name].to_numpy().tolist()}
            counted = given if kind == "cumulative" else counted | given
        server = server or bb.load("s.nc", MODEL)
        history = bb.load("s.nc", MODEL).history
        seen = history.groupby(["arm", "reward"])["repeats"].sum()
        assert seen[seen > 0].to_dict() == Counter(counted.values()) + served
    assert n_counted > (0 if kind == "undeclared" else 2)


@pytest.mark.slow
def test_hillstrom_whole_by_day_and_as_running_totals(advise, data_folder):
    log = pd.read_csv(data_folder / "hillstrom.csv.gz")
    days, tables = np.array_split(np.arange(len(log)), 14), []
    totals = log.assign(n=1)[["email", "visit", "n"]]
    ways = {
        "": [log],
        "--logs new": [log.iloc[day] for day in days],
        "--logs cumulative": [log[: day[-1] + 1] for day in days],
        "--logs cumulative --trials n": [
            totals[: day[-1] + 1].groupby("email", as_index=False).sum() for day in days
        ],
    }
    for option, frames in ways.items():
        Path("s.nc").unlink(missing_ok=True)
        for day, frame in enumerate(frames):
            save(frame, f"{day}.csv")
            found = advise(f"{day}.csv " + f"--arm email --reward visit {option}" * (not day))
        table = pd.DataFrame(found["arms"]).set_index("arm").sort_index()
        tables.append(table.drop(columns="expected_loss"))
    assert tables[0]["pulls"].sum() == 64_000
    for table in tables[1:]:
        pd.testing.assert_frame_equal(table, tables[0], rtol=1e-9)
