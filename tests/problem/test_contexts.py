"""Contexts that only an update needs, infinite ones, segments by label, and rows of frames."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest

import bayesbandit as bb
from bayesbandit.problem.problem import read_model
from bayesbandit.problem.segments import Segments

ARM = {"dims": "arm"}


def segmented(labels):
    with pm.Model(coords={"arm": ["A", "B"], "region": labels}) as model:
        mu = pm.Normal("mu", dims=("region", "arm"))
        pm.Normal("reward", mu[pm.Data("where", np.int64(0))] + pm.Data("x", 0.0), **ARM)
    return read_model(model, ["where", "x"]).contexts


@pytest.mark.parametrize(
    ("labels", "given", "positions", "unknown"),
    [
        (["DE", "US"], ["US", "DE", 1, 0.0, "1"], [1, 0, 1, 0, 1], ["us", 2, -1, 0.5, None]),
        ([2021, 1, 0], [0, 1, 2021, "2021", 1.0, "1.0"], [2, 1, 0, 0, 1, 1], [2, np.nan]),
        ([10, 20], [20, 10], [1, 0], [0, 1]),
        (["1", "2", "3"], ["3", 3, 1], [2, 2, 0], [0, "03"]),
        (["02134", "10001"], ["10001", 2134, 1], [1, 0, 1], ["2134"]),
        (["7", "07"], ["07", "7", 1], [1, 0, 1], ["007"]),
        ([True, False], [False, True, "TRUE", 0], [1, 0, 0, 1], [2]),
        ([0.5, 2.5], [2.5, "0.5", 1], [1, 0, 1], [1.5]),
        (
            list(pd.date_range("2020", periods=2)),
            [pd.Timestamp("2020-01-02"), "2020-01-01"],
            [1, 0],
            [],
        ),
    ],
)
def test_labels_and_positions(labels, given, positions, unknown):
    segments = Segments("region", labels)
    assert segments.positions(given).tolist() == positions
    assert [segments.positions(value) for value in given] == positions
    assert segments.positions(segments.at(positions)).tolist() == positions
    for value in unknown:
        with pytest.raises(bb.DataError, match="Row 1: Unknown region") as caught:
            segments.positions([labels[0], value])
        assert all(repr(label) in str(caught.value) for label in labels)


def test_a_context_can_be_a_dict_a_row_or_a_frame():
    contexts = segmented([2021, 2020])
    frame = pd.DataFrame({"x": [0.5, 2.0], "note": "n", "where": [2020, 2021]}, index=[7, 3])
    for row in ({"where": 2020, "x": 0.5}, frame.iloc[0], frame.head(1)):
        assert contexts.one(row).tolist() == [[1, 0.5]]
    table = contexts.table(frame, 2)
    assert table.tolist() == [[1, 0.5], [0, 2]]
    assert contexts.row_labels(frame).tolist() == [7, 3]
    assert contexts.to_frame(table).equals(frame[["where", "x"]].reset_index(drop=True))
    with pytest.raises(bb.DataError, match="has 2 rows, but needs 1"):
        contexts.one(frame)
    with pytest.raises(bb.DataError, match="one column for 'x'"):
        contexts.table(frame.drop(columns="x"), 2)
    with pytest.raises(bb.DataError, match=r"^Unknown where 0\. They are 2021, 2020\."):
        contexts.one({"where": 0, "x": 1.0})
