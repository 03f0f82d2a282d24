"""A row whose id is known replaces the earlier one, and keeps its period."""

import copy
import datetime
import uuid

import numpy as np
import pandas as pd
import pytest
from helpers import assert_mean, both_paths, draws_of

import bayesbandit as bb

MODEL = bb.models.beta_bernoulli(["A", "B"])


def table(*rows):
    return pd.DataFrame(rows, columns=["id", "arm", "reward"])


def rewards(bandit):
    return bandit.history.set_index("id")["reward"].to_dict()


@pytest.mark.parametrize("inference", both_paths)
@pytest.mark.parametrize("discount", [1, 0.5])
def test_a_cumulative_export_gives_the_posterior_of_its_last_state(inference, discount):
    bandit = bb.Bandit(MODEL, inference=inference, discount=discount, random_seed=0)
    monday = [(i, "A", 0) for i in range(8)]
    bandit.update_from(table(*monday), id="id")
    tuesday = [(i, "A", int(i < 4)) for i in range(8)] + [(i, "B", 0) for i in range(8, 12)]
    for _ in range(2):
        bandit.update_from(table(*tuesday[::-1]), id="id")
    bandit.update("B", 1, id=7)
    assert bandit.history["period"].tolist() == [0] * 8 + [1] * 4
    # Monday's rows end as four successes and three failures of A, and a success of B.
    expected = [(1 + 4 * discount) / (2 + 7 * discount), (1 + discount) / (6 + discount)]
    assert_mean(draws_of(bandit.posterior(), "p"), expected, 1500)
    np.testing.assert_allclose(bandit.view().log.tally().pulls, [[7 * discount, 4 + discount]])


@pytest.mark.parametrize("name", ["a", "\x01", "\x01\x02"])
def test_an_id_that_comes_twice_in_a_batch_keeps_its_last_row(name):
    bandit = bb.Bandit(MODEL)
    bandit.update_from(table((name, "A", 0), ("b", "B", 0), (name, "A", 1)), id="id")
    assert bandit.history["reward"].tolist() == [1, 0]


def test_views_and_copies_stay_as_they_were():
    bandit = bb.Bandit(MODEL, bb.UCB1())
    bandit.update_from(table((1, "A", 0), (2, "B", 0)), id="id")
    bandit.choose()
    view, twin = bandit.view(), copy.copy(bandit)
    bandit.update_from(table((1, "B", 1)))
    twin.update_from(table((2, "B", 1)))
    twin.update("A", 1, id=3)
    bandit.update("A", 0, id=4)
    assert view.log.to_frame()[["arm", "reward"]].to_numpy().tolist() == [["A", 0], ["B", 0]]
    assert view.log.tally().totals.tolist() == [[0, 0]]
    assert bandit.view().log.tally().totals.tolist() == [[0, 1]]
    assert (rewards(bandit), rewards(twin)) == ({"1": 1, "2": 0, "4": 0}, {"1": 0, "2": 1, "3": 1})


def test_an_amendment_keeps_the_propensity_and_no_repeats_withdraw_a_row():
    bandit = bb.Bandit(MODEL)
    for id in "abc":
        bandit.update("A", 0, id=id, propensity=0.25)
    bandit.update("A", 1, id="a")
    bandit.update("B", 1, id="b")
    bandit.update("A", 0, id="c", repeats=0)
    np.testing.assert_array_equal(bandit.history["propensity"], [0.25, np.nan, 0.25])
    np.testing.assert_allclose(bandit.with_model(MODEL).summary()["mean"], 2 / 3)


def test_the_last_of_a_tables_rows_with_one_id_counts(caplog):
    bandit = bb.Bandit(MODEL)
    bandit.update_from(table((1, "A", 0), (2, "A", 0), (1, "A", 1)), id="id")
    assert rewards(bandit) == {"1": 1, "2": 0}
    assert "1 rows are replaced" in caplog.text


def test_a_column_called_id_is_taken_only_once_ids_are_in_use():
    bandit = bb.Bandit(MODEL)
    for _ in range(2):
        bandit.update_from(table((1, "A", 0)))
    bandit.update("A", 0, id=1)
    bandit.update_from(table((1, "A", 1)))
    assert bandit.history[["id", "reward"]].to_numpy().tolist() == [["", 0], ["", 0], ["1", 1]]


AWKWARD = ["007", "7", "1e5", "100000", str(2**63 - 1), str(2**63 - 2), "NA", "1.10", "1.1", "é,x"]


@pytest.mark.parametrize("suffix", ["csv", "parquet", "xlsx", "nc"])
def test_ids_keep_their_identity_through_files(tmp_path, suffix):
    bandit, other, path = bb.Bandit(MODEL), bb.Bandit(MODEL), tmp_path / f"log.{suffix}"
    bandit.update("B", 1)
    bandit.update_from(table(*((id, "A", 0) for id in AWKWARD)), id="id")
    if suffix == "nc":
        bandit.save(path)
        other = bb.load(path, MODEL)
    else:
        getattr(bandit.history, {"xlsx": "to_excel"}.get(suffix, f"to_{suffix}"))(path)
        other.update_from(path)
    for id in (7.0, np.int64(2**63 - 1), " 1e5", "100,000"):
        other.update("A", 1, id=id)
    ones = {"", "100000", "7", "1e5", str(2**63 - 1)}
    assert rewards(other) == {id: int(id in ones) for id in ["", *AWKWARD]}


@pytest.mark.parametrize(
    "ids",
    [
        pd.Series([2**64 - 1, 3], dtype="uint64"),
        pd.Series([2**62 + 1, -3], dtype="Int64"),
        pd.Series([12.0, 3.5]),
        pd.Series([12.0, 3.0]),
        pd.Series([5, "x"]),
        pd.Series([2**62 + 1, 3], dtype="category"),
        pd.Series([uuid.UUID(int=5), datetime.date(2026, 1, 2)]),
        pd.Series(pd.to_datetime(["2026-01-02 00:00", "2026-01-02 10:30"])),
    ],
    ids=lambda ids: str(ids.dtype),
)
def test_a_frame_its_file_and_calls_agree(tmp_path, ids):
    frame, bandit = pd.DataFrame({"id": ids, "arm": "A", "reward": 0}), bb.Bandit(MODEL)
    frame.to_csv(tmp_path / "log.csv")
    bandit.update_from(frame, id="id")
    bandit.update_from(tmp_path / "log.csv", id="id")
    for id in ids:
        bandit.update("A", 1, id=id)
    assert bandit.history["reward"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("id", "message"),
    [
        (" ", "empty"),
        (2.0**60, "rounded"),
        ("a\0", "NUL"),
        ("1.23457E+18", "rounded"),
        ((1, 2), "cannot be an id"),
    ],
)
def test_what_cannot_tell_rows_apart_is_refused(id, message):
    bandit = bb.Bandit(MODEL)
    bandit.update("A", 0, id=1)
    with pytest.raises(bb.DataError, match=f"Row 1: .*{message}"):
        bandit.update_from(table((1, "A", 1), (id, "A", 0)), id="id")
    with pytest.raises(bb.DataError, match=message):
        bandit.update("A", 0, id=id)
    assert rewards(bandit) == {"1": 0}


@pytest.mark.parametrize("first", [(1, "A", 1), (2, "A", 1)])
def test_an_interrupted_update_leaves_no_trace(monkeypatch, first):
    bandit = bb.Bandit(MODEL)
    bandit.update("A", 0, id=1)
    before, engine = bandit.history, bandit.view().agent.engine

    def interrupted(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(type(engine), "observe", interrupted)
        with pytest.raises(KeyboardInterrupt):
            bandit.update_from(table(first, (3, "B", 1)).assign(propensity=0.5), id="id")
    pd.testing.assert_frame_equal(bandit.history, before)
    bandit.update("B", 0)
    bandit.update("B", 0, id=3)
    assert rewards(bandit) == {"1": 0, "": 0, "3": 0}
    np.testing.assert_allclose(bandit.summary()["mean"], [1 / 3, 1 / 4])


def test_a_file_may_be_retried_but_may_not_undo_a_later_one(tmp_path):
    bandit, monday, tuesday = bb.Bandit(MODEL), tmp_path / "1.csv", tmp_path / "2.csv"
    table((1, "A", 0)).to_csv(monday)
    table((1, "A", 1), (2, "B", 0)).to_csv(tuesday)
    for file in (monday, monday, tuesday, tuesday):
        bandit.update_from(file, id="id")
    with pytest.raises(bb.DataError, match="would undo later amendments"):
        bandit.update_from(monday, id="id")
    assert (rewards(bandit), bandit.view().log.end) == ({"1": 1, "2": 0}, (2, 2))


@pytest.mark.slow
def test_whatever_writers_do_no_saved_amendment_is_lost(tmp_path):
    """Rewards only rise, so a loss would show as a fall. Each id has one writer at a time."""
    rng, model, path = np.random.default_rng(0), bb.models.gaussian(2), tmp_path / "bandit.nc"
    first = bb.Bandit(model)
    first.update_from({"id": range(40), "arm": 0, "reward": 0}, id="id")
    first.save(path)
    writers, saved = [copy.copy(first) for _ in range(3)], rewards(first)
    for step in range(1, 40):
        bandit = writers[rng.integers(3)]
        if rng.random() < 0.6:
            bandit.update(0, float(step), id=step + 100 * rng.integers(2))
            continue
        own = rewards(bandit)
        saved = {id: max(saved.get(id, 0), own.get(id, 0)) for id in saved | own}
        bandit.save(path)
        assert rewards(bb.load(path, model)) == rewards(bandit) == saved


def test_an_id_of_several_columns():
    bandit = bb.Bandit(MODEL)
    log = pd.DataFrame({"day": ["a|b", "a", "a"], "row": ["c", "b|c", 7.0], "arm": "A"})
    bandit.update_from(log.assign(reward=0), id=["day", "row"])
    bandit.update_from(log[1:2].assign(reward=1))
    bandit.update("A", 1, id="a|7")
    assert rewards(bandit) == {r"a\|b|c": 0, r"a|b\|c": 1, "a|7": 1}


def test_the_column_of_ids_is_remembered(tmp_path):
    bandit = bb.Bandit(MODEL)
    bandit.update_from({"visitor": [1, 2], "arm": "A", "reward": 0}, id="visitor")
    bandit.save(tmp_path / "bandit.nc")
    bandit = bb.load(tmp_path / "bandit.nc", MODEL)
    bandit.update_from({"visitor": [2, 3], "id": [1, 2], "arm": "A", "reward": 1})
    with pytest.raises(bb.DataError, match=r"come from 'visitor'.*give id='id'"):
        bandit.update_from(table((1, "A", 1)))
    assert rewards(bandit) == {"1": 0, "2": 1, "3": 1}


def test_a_file_that_was_counted_without_ids_is_not_counted_with_them(tmp_path):
    bandit, path = bb.Bandit(MODEL), tmp_path / "log.csv"
    bandit.update_from({"visitor": range(11), "arm": "A", "reward": 0}, id="visitor")
    pd.DataFrame({"user": range(20, 25), "arm": "B", "reward": 1}).to_csv(path)
    bandit.update_from(path)
    for _ in range(6):
        with pytest.raises(bb.DataError, match="was given before"):
            bandit.update_from(path, id="user")
    assert len(bandit.history) == 16


def test_amending_one_outcome_keeps_the_others():
    bandit = bb.Bandit(bb.models.efficacy_toxicity(["A", "B"]))

    def seen():
        return bandit.history[["response", "harm"]].fillna(-1).to_numpy().tolist()

    bandit.update("A", {"harm": 1}, id=1)
    bandit.update("A", {"response": 1}, id=1)
    assert seen() == [[1, 1]]
    bandit.update_from({"id": [1, 2], "arm": "A", "response": 0})
    assert seen() == [[0, 1], [0, -1]]
    bandit.update("A", {"harm": None}, id=1)
    bandit.update_from({"id": [2], "arm": "A", "response": None, "harm": 0})
    assert seen() == [[0, -1], [-1, 0]]
    with pytest.raises(bb.DataError, match="other trials"):
        bandit.update_from({"id": [2], "arm": "A", "response": 3, "n": 9}, trials="n")


def test_an_amendment_is_checked_with_what_it_keeps():
    bandit = bb.Bandit(bb.models.bought_then_spent(["A", "B"]))
    bandit.update("A", {"bought": 1}, id=1)
    bandit.update("A", {"spend": 12.5}, id=1)
    with pytest.raises(bb.DataError, match="give None to clear it"):
        bandit.update("A", {"bought": 0}, id=1)
    assert bandit.history[["bought", "spend"]].to_numpy().tolist() == [[1, 12.5]]


def test_rounds_are_amended_into_totals():
    bandit = bb.Bandit(bb.models.gamma_poisson(["A", "B"]))
    bandit.update_from(table((1, "A", 2), (2, "B", 0)), id="id")
    bandit.update_from(table((1, "A", 7), (2, "B", 0)).assign(n=[3, 1]), trials="n")
    assert bandit.history[["reward", "trials"]].to_numpy().tolist() == [[7, 3], [0, 1]]


def test_the_log_shares_no_memory_with_a_table():
    frame, bandit = table((1, "A", 0.0)).assign(repeats=2.0, propensity=0.5), bb.Bandit(MODEL)
    before = frame.copy()
    bandit.update_from(frame, id="id")
    bandit.update("B", 1, id=1)
    pd.testing.assert_frame_equal(frame, before)
