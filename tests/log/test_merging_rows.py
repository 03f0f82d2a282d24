"""Rows are merged by their hashes, and must come out as pandas would group them."""

import numpy as np
import pandas as pd
import pytest

from bayesbandit.schema.rows import Rows


@pytest.mark.parametrize("n_contexts", [0, 1, 5])
def test_merged_rows_are_the_groups_of_equal_rows(n_contexts):
    rng, n = np.random.default_rng(n_contexts), 3000
    values = [0.0, -0.0, 1.0, np.nextafter(1, 2), np.nan, -np.nan, 1e300]
    tables = rng.choice(values, (n, 2)), rng.choice(values[:3], (n, n_contexts))
    rows = Rows(rng.integers(3, size=n), *tables, rng.random(n))

    def groups(own):
        frame = pd.DataFrame(np.column_stack(own.columns[:3]) + 0.0).fillna(-1)
        return frame.assign(weight=own.weight).groupby([*frame])["weight"].sum()

    merged = rows.merged()
    assert len(merged) == len(groups(rows))
    assert (np.diff(merged.arm) >= 0).all()
    pd.testing.assert_series_equal(groups(merged), groups(rows))
