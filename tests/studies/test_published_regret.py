"""Quick versions of benchmarks/reproduce.py: mean regret after 1,000 rounds."""

import numpy as np
import pytest
from published import ROWS, measure


@pytest.mark.parametrize("row", ROWS, ids=lambda row: f"{row.setup}: {row.name}")
def test_regret_matches(row):
    mean, error = measure(row, 20 if row.name == "IDS" else 500)
    assert abs(mean - row.regret) < 4 * np.hypot(error, row.error)
