"""Times as users give them, and the periods that they fall in."""

import datetime as dt

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers import frequencies

import bayesbandit as bb

MODEL = bb.models.drifting_gaussian(["A", "B"], step=0.5)
DAYS = pd.to_datetime(["2024-02-28 09:00", "2024-02-29 23:59", "2024-03-13 00:00"])


def table(times):
    return pd.DataFrame({"arm": ["A", "B", "A"], "reward": [2.0, 1.0, 0.5], "when": times})


def state(bandit):
    return bandit.summary()[["mean", "eti89_lb", "eti89_ub"]].to_numpy()


@pytest.mark.parametrize(
    "times",
    [
        [7, 8, 21],
        [-0.5, 0.9, 13.2],
        ["45350", "45351", "45364"],
        DAYS,
        DAYS.as_unit("s"),
        DAYS.tz_localize("UTC").tz_convert("Asia/Tokyo"),
        DAYS.to_period("D"),
        pd.Categorical(DAYS.astype(str)),
        [day.date() for day in DAYS],
        ["2024-02-28", "2024-02-29 10:00", " 2024-03-13T05:00:00.123"],
        ["2024-02-28T09:00:00Z", "2024-03-01T00:30:00+01:00", "2024-03-12T20:00:00-0500"],
        ["2024/02/28", "2024/02/29", "2024/03/13"],
        ["2/28/2024 9:00", "2/29/2024 23:59", "3/13/2024 0:00"],
        ["28.02.2024", "29.02.2024", "13.03.2024"],
        ["28 Feb 2024", "29 Feb 2024", "13 Mar 2024"],
    ],
)
def test_every_way_of_writing_times_gives_the_same_periods(times):
    bandit = bb.Bandit(MODEL)
    bandit.update_from(table(times), time="when")
    assert bandit.history["period"].tolist() == [0, 1, 14]
    one_by_one = bb.Bandit(MODEL)
    for row in table(times).itertuples():
        one_by_one.update(row.arm, row.reward, time=row.when)
    np.testing.assert_allclose(state(one_by_one), state(bandit))


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "parquet"])
def test_times_come_from_files_and_back_from_the_history(tmp_path, suffix):
    path, bandit, again = tmp_path / f"log.{suffix}", bb.Bandit(MODEL), bb.Bandit(MODEL)
    getattr(table(DAYS), "to_" + suffix.replace("xlsx", "excel"))(path, index=False)
    bandit.update_from(path, time="when")
    assert bandit.history["time"].tolist() == DAYS.tolist()
    again.update_from(bandit.history)
    pd.testing.assert_frame_equal(again.history, bandit.history)


@pytest.mark.parametrize(
    ("times", "cause"),
    [
        (["01/02/2024", "02/02/2024", "03/02/2024"], "Row 0.*day or month"),
        ([20240228, 20240229, 20240301], "Row 0.*numbers count periods"),
        ([1.7e9, 1.7e9, 1.8e9], "Unix"),
        (["2024-02-28", "soon", "2024-03-01"], "Row 1.*'soon'"),
        (["2024-02-28 10:00", "2024-02-29 10:00Z", "2024-03-01"], "Row 1.*time zone"),
        ([1, None, 3], "Row 1.*empty"),
        ([DAYS[0], pd.NaT, DAYS[1]], "Row 1.*empty"),
        ([True, False, True], "no time"),
        ([1, np.inf, 3], "Row 1"),
    ],
)
def test_times_with_two_readings_or_none_are_refused(times, cause):
    bandit = bb.Bandit(MODEL)
    with pytest.raises(bb.DataError, match=cause):
        bandit.update_from(table(times), time="when")
    assert bandit.history.empty


@pytest.mark.parametrize("style", ["%d/%m/%Y %H:%M", "%m/%d/%Y %H:%M", "%Y-%m-%dT%H:%M"])
def test_a_file_is_known_with_its_times_written_another_way(tmp_path, style):
    path, bandit = tmp_path / "log.csv", bb.Bandit(MODEL)
    table(DAYS).to_csv(path, index=False)
    bandit.update_from(path, time="when")
    table(DAYS).to_csv(path, index=False, date_format=style)
    with pytest.raises(bb.DataError, match="was given before"):
        bandit.update_from(path, time="when")


def test_a_clock_keeps_to_one_kind_of_time():
    bandit = bb.Bandit(MODEL)
    bandit.update("A", 1.0, time=3)
    with pytest.raises(bb.DataError, match="Earlier times were numbers"):
        bandit.advance("2024-03-01")


@pytest.mark.parametrize("period", ["1M", 7, "7", "-1D", "0h", None])
def test_a_period_is_a_fixed_length(period):
    with pytest.raises(ValueError, match="fixed length"):
        bb.Bandit(MODEL, period=period)


def test_weeks_begin_on_monday():
    bandit = bb.Bandit(MODEL, period=dt.timedelta(weeks=1))
    bandit.update_from(table(["2024-03-03", "2024-03-04", "2024-03-10"]), time="when")
    assert bandit.history["period"].tolist() == [0, 1, 1]


def test_the_first_time_follows_the_periods_without_and_later_rows_are_in_the_present():
    bandit, again = bb.Bandit(MODEL), bb.Bandit(MODEL)
    bandit.update("A", 1.0)
    bandit.update("A", 2.0)
    before = state(bandit)
    bandit.advance(50)
    np.testing.assert_allclose(state(bandit), before)
    bandit.advance(53)
    bandit.advance(51)
    bandit.update("B", 0.0)
    assert bandit.history["period"].tolist() == [0, 1, 5]
    assert bandit.history["time"].iloc[-1] == 53
    again.update_from(bandit.history)
    assert again.history["period"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize(("model", "discount"), [(MODEL, 1), (bb.models.gaussian(["A", "B"]), 0.8)])
def test_order_amendments_and_saving_change_nothing(tmp_path, seed, model, discount):
    rng, n = np.random.default_rng(seed), 10
    rows = pd.DataFrame({"arm": rng.choice(["A", "B"], n), "reward": rng.normal(size=n)})
    rows = rows.assign(when=rng.integers(-5, 15, n), id=range(n))
    whole, bandit = (bb.Bandit(model, bb.BayesUCB(), discount=discount) for _ in range(2))
    whole.update_from(rows.sort_values("when"), time="when", id="id")
    slips = rows.assign(reward=0.0, when=rng.integers(-50, 50, n)).sample(4, random_state=seed)
    for row in pd.concat([slips, rows.sample(frac=1, random_state=seed)]).itertuples():
        if rng.random() < 0.5:
            bandit.update(row.arm, row.reward, time=row.when, id=row.id)
        else:
            bandit.update_from(pd.DataFrame([row._asdict()]), time="when", id="id")
        bandit.choose()
    np.testing.assert_allclose(state(bandit), state(whole))
    np.testing.assert_allclose(bandit.view().log.tally().totals, whole.view().log.tally().totals)
    bandit.save(tmp_path / "state.nc")
    loaded = bb.load(tmp_path / "state.nc", model)
    pd.testing.assert_frame_equal(loaded.history, bandit.history)
    np.testing.assert_allclose(state(loaded.with_model(model)), state(whole))


def test_a_discount_follows_the_clock():
    bandit = bb.Bandit(bb.models.beta_bernoulli(2), bb.UCB1(), discount=0.5, period="12h")
    bandit.update(0, 1, repeats=8, time="2024-01-01")
    bandit.update(0, 1, repeats=8, time="2024-01-01 03:00")
    bandit.advance("2024-01-02")
    assert bandit.summary()["mean"].iloc[0] == pytest.approx(5 / 6)
    assert bandit.view().log.tally().pulls.tolist() == [[4, 0]]
    assert frequencies(bandit, 5).tolist() == [0, 1]


@pytest.mark.parametrize("is_table", [False, True])
def test_a_time_with_no_rounds_stays_the_present(is_table):
    bandit, whole = bb.Bandit(MODEL), bb.Bandit(MODEL)
    bandit.update("A", 1.0, time=2, id=1)
    if is_table:
        bandit.update_from({"arm": ["B"], "reward": 0.0, "repeats": 0, "when": 9}, time="when")
    else:
        bandit.update("B", 0.0, repeats=0, time=9)
    bandit.update("A", 1.0, time=3, id=1)
    whole.update("A", 1.0, time=3)
    whole.advance(9)
    np.testing.assert_allclose(state(bandit), state(whole))


def test_a_refused_file_leaves_the_times_that_it_would_have_changed(tmp_path):
    bandit = bb.Bandit(bb.models.gaussian(["A", "B"]), discount=0.5)
    bandit.update_from({"arm": ["B"] * 10_000, "reward": 0.0})
    table([1, 5, 6]).assign(id=range(3)).to_csv(path := tmp_path / "log.csv")
    bandit.update_from(path, time="when", id="id")
    bandit.update("A", 3.0, time=4, id=0)
    view, history = bandit.view(), bandit.history
    with pytest.raises(bb.DataError, match="would undo"):
        bandit.update_from(path, time="when")
    assert bandit.view() is view
    pd.testing.assert_frame_equal(bandit.history, history)
    pd.testing.assert_frame_equal(view.log.to_frame(), history)


def test_two_writers_merge_their_times(tmp_path):
    path, first, whole = tmp_path / "state.nc", bb.Bandit(MODEL), bb.Bandit(MODEL)
    first.update("A", 1.0, time=5)
    first.save(path)
    second = bb.load(path, MODEL)
    first.update("B", 2.0, time=8)
    second.update("A", 0.5, time=2)
    second.advance(11)
    first.save(path)
    second.save(path)
    for arm, reward, time in ("A", 0.5, 2), ("A", 1.0, 5), ("B", 2.0, 8):
        whole.update(arm, reward, time=time)
    whole.advance(11)
    for merged in second, bb.load(path, MODEL):
        np.testing.assert_allclose(state(merged), state(whole))


def test_a_file_without_times_has_no_trace_of_a_clock(tmp_path):
    bandit = bb.Bandit(bb.models.beta_bernoulli(2))
    for time, version in (None, 2), (3, 3):
        bandit.update(0, 1, time=time)
        bandit.save(tmp_path / "state.nc")
        with xr.open_dataset(tmp_path / "state.nc", engine="h5netcdf") as saved:
            assert saved.attrs["format_version"] == version
            assert ("clock" in saved.attrs) == ("time" in saved) == (time is not None)
