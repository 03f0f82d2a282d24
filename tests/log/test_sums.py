"""Rows of sums are found by their arithmetic, and honest tables are let through."""

import io
import json

import numpy as np
import pandas as pd
import pytest

import bayesbandit as bb
from bayesbandit.cli import main
from bayesbandit.log.reading import Sheet
from bayesbandit.log.sums import refuse_sums
from bayesbandit.studies import world_from_table

DAYS = "Mon,A,30,1000 Mon,B,41,1100 Tue,A,25,900 Tue,B,52,1200"


def table(rows, header="day,arm,reward,n"):
    return pd.read_csv(io.StringIO("\n".join([header, *rows.split()]).replace("_", " ")))


def update(frame, **options):
    bandit = bb.Bandit(bb.models.beta_bernoulli(sorted(set(frame["arm"]))))
    bandit.update_from(frame, trials="n", **options)
    return bandit.history["repeats"].sum()


@pytest.fixture
def advise(tmp_path, capsys):
    """The pulls of each arm, or the refusal."""

    def advise(frame, words="beta_bernoulli --trials n"):
        frame.to_csv(tmp_path / "log.csv", index=False)
        failed = main(["advise", *words.split(), str(tmp_path / "log.csv"), "--json"])
        printed = capsys.readouterr()
        if failed:
            return printed.err
        return {arm["arm"]: arm["pulls"] for arm in json.loads(printed.out)["arms"]}

    return advise


NEW_ARMS = {
    "below": (f"{DAYS} ,All,148,4200", 6),
    "above": (f",Alle,148,4200 {DAYS}", 2),
    "between": ("Mon,A,1,10 Mon,All,3,20 Mon,B,2,10", 3),
    "above and below": (f",Total,148,4200 {DAYS} ,Total,148,4200", 2),
    "each day": (
        "Mon,A,30,1000 Mon,B,41,1100 Mon,Sum,71,2100 Tue,A,25,900 Tue,B,52,1200 Tue,Sum,77,2100",
        4,
    ),
    "each arm": (f"{DAYS} ,A_Total,55,1900 ,B_Total,93,2300", 6),
    "each arm, and all": (f"{DAYS} ,A_Σ,55,1900 ,B_Σ,93,2300 ,Σ,148,4200", 6),
    "one arm": (f"{DAYS} ,A_Total,55,1900", 6),
    "before later rows": (f"{DAYS} ,合計,148,4200 Wed,A,9,300 Wed,B,8,310", 6),
    "with a summed arm": ("Mon,1,30,1000 Mon,2,41,1100 Total,3,71,2100", 4),
    "with no successes on one arm": ("Mon,A,0,1000 Mon,B,5,1000 Mon,*,5,2000", 4),
}


@pytest.mark.parametrize("name", NEW_ARMS)
def test_sums_do_not_become_arms(advise, name):
    rows, row = NEW_ARMS[name]
    assert f"Row {row} of log.csv: It is the sum of other rows" in advise(table(rows))


DOUBLED = {
    "a word for a day": (f"{DAYS} Total,A,55,1900 Total,B,93,2300", 4),
    "a gap for a day": (f",A,55,1900 ,B,93,2300 {DAYS}", 0),
    "a gap among numbers": ("1,A,1,10 2,A,2,10 ,A,3,20 1,B,0,9 2,B,0,8 ,B,0,17", 2),
    "one arm only": (f"{DAYS} Both,B,93,2300", 4),
    "an arm filled down": (f"{DAYS} Total,B,148,4200", 4),
    "a month among days": (
        "2024-03-01,A,3,90 2024-03-02,A,4,80 2024-03,A,7,170 2024-04-01,B,1,9",
        2,
    ),
    "weeks": (
        "1,A,3,90 2,A,4,80 Week_1,A,7,170 8,A,5,70 9,A,2,60 Week_2,A,7,130 15,A,1,50 15,B,1,40",
        2,
    ),
}


@pytest.mark.parametrize("name", DOUBLED)
def test_sums_do_not_count_twice(advise, name):
    rows, row = DOUBLED[name]
    with pytest.raises(bb.DataError, match=f"Row {row}: It is the sum of other rows"):
        update(table(rows))
    assert f"Row {row + 2} of log.csv: It is the sum" in advise(table(rows))


def test_a_mark_in_the_index():
    with pytest.raises(bb.DataError, match="sum of other rows"):
        update(table(DOUBLED["a word for a day"][0]).set_index("day"))


def test_a_sum_of_rounds(advise):
    rounds = table("1,A,5.1 1,B,2.2 2,A,-1.25 2,B,3.3 ,All,9.35", "day,arm,reward")
    assert "Row 6 of log.csv: It is the sum" in advise(rounds, "gaussian")


def test_no_honest_log_of_rounds_is_refused():
    rng = np.random.default_rng(0)
    for _ in range(100):
        labels = {"arm": "AB", "country": ["DE", "FR", "US", "UK"], "device": ["phone", "desk"]}
        frame = pd.DataFrame({name: rng.choice([*own], 300) for name, own in labels.items()})
        paid = {"reward": rng.choice([10.0, 20, 30], 300) * (rng.random(300) < 0.05)}
        refuse_sums(Sheet(frame.assign(**paid)), "arm", paid, "", False, are_totals=False)
    frame.loc[299, "arm"], paid["reward"][299] = "All", paid["reward"][:299].sum()
    with pytest.raises(bb.DataError, match="Row 299: It is the sum"):
        refuse_sums(Sheet(frame.assign(**paid)), "arm", paid, "", False, are_totals=False)


@pytest.mark.parametrize("seed", range(10))
def test_margins_are_found_in_any_order(seed):
    rng = np.random.default_rng(seed)
    levels = [range(rng.integers(2, 9)), ["phone", "desk"], list("ABC")]
    frame = pd.MultiIndex.from_product(levels, names=["day", "device", "arm"]).to_frame(index=False)
    frame["n"] = rng.integers(1, 10 ** rng.integers(2, 6), len(frame))
    frame["reward"] = rng.binomial(frame["n"], 0.2)
    assert update(frame) == frame["n"].sum()
    over, kept = rng.permutation(["day", "device"]).tolist()
    margin = frame.groupby([kept, "arm"], as_index=False)[["reward", "n"]].sum()
    with pytest.raises(bb.DataError, match="sum of other rows"):
        update(pd.concat([frame, margin.assign(**{over: "any"})]).sample(frac=1, random_state=seed))


@pytest.mark.parametrize(
    "rows",
    [
        "x,A,9,100 x,B,14,110 x,All,23,210 y,A,30,900 y,B,21,800 y,All,51,1700",
        "x,A,9,100 x,B,14,110 y,A,30,900 y,B,21,800 All,A,39,1000 All,B,35,910",
    ],
)
def test_sums_in_past_experiments(rows):
    past = table(rows, "experiment,arm,reward,n")
    with pytest.raises(bb.DataError, match=r"sum of other rows.*check_sums=False"):
        world_from_table(past, trials="n")
    world = world_from_table(past, trials="n", check_sums=False)
    assert world["mean_observed"].get_value().size == 6


HONEST = {
    "a name like a sum's": "Mon,Basis,30,1000 Mon,Gesamtpaket,41,1000 Mon,Total,35,1000",
    "two equal arms": "Mon,A,30,1000 Mon,B,30,1000",
    "three equal arms": "Mon,A,30,1000 Mon,B,30,1000 Mon,C,30,1000",
    "equal days": "Mon,A,5,100 Mon,B,5,100 Tue,A,5,100 Tue,B,5,100 Wed,A,5,100 Wed,B,5,100",
    "no successes": "Mon,A,0,1000 Mon,B,0,1000 Mon,C,0,2000",
    "no trials": "Mon,A,30,1000 Mon,B,0,0 Mon,C,30,1000 Mon,D,0,0",
    "a doubled batch": "1,A,3,100 1,B,4,100 2,A,5,100 2,B,2,100 3,A,8,200 3,B,6,200",
}


@pytest.mark.parametrize("name", HONEST)
def test_honest_tables(advise, name):
    frame = table(HONEST[name])
    assert advise(frame) == frame.groupby("arm")["n"].sum().to_dict()
    assert update(frame) == frame["n"].sum()


def test_the_remedy_for_a_coincidence(advise):
    frame = table("short,A,10,100 long,B,20,200 plain,C,30,300")
    assert update(frame) == 600  # The model says that C is an arm.
    assert "--no-check-sums" in advise(frame)
    assert advise(frame, "beta_bernoulli --trials n --no-check-sums")["C"] == 300

    frame = table("Mon,A,3,100 Tue,A,5,100 Wed,A,8,200 Mon,B,1,100")
    with pytest.raises(bb.DataError, match="check_sums=False"):
        update(frame)
    assert update(frame, check_sums=False) == 500


def test_a_long_table_of_small_counts():
    rng = np.random.default_rng(0)
    users = ["".join(letters) for letters in rng.choice(list("abcdefgh"), (5000, 6))]
    n = rng.integers(1, 5, 5000)
    frame = pd.DataFrame({"user": users, "arm": rng.integers(2, size=5000), "n": n})
    assert update(frame.assign(reward=rng.binomial(n, 0.3))) == n.sum()


def test_upworthy_has_no_sums(data_folder):
    columns = {"experiment": "test_id", "reward": "clicks", "trials": "impressions"}
    assert len(world_from_table(data_folder / "upworthy.csv", arms=4, **columns).coords["arm"]) == 4


@pytest.mark.parametrize("twin", ["control", "Control.", "Ｃontrol", "Con\u200btrol"])
def test_a_slip_in_typing_makes_no_second_arm(advise, twin):
    printed = advise(table(f"1,Control,3,90 1,B,4,80 2,{twin},5,70"))
    assert f"Row 4 of log.csv: {twin!r} looks like 'Control'" in printed


def test_two_unicode_forms_are_one_arm(advise):
    assert advise(table("1,Café,3,90 1,B,4,80 2,Cafe\u0301,5,70")) == {"Café": 160, "B": 80}
