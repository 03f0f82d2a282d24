"""Models of many shapes convert, which proves their density."""

import pytest
from shapes import BAMBI, PYMC, TABLE, bambi_model, bambi_settings

from bayesbandit.convert.sources import convert
from bayesbandit.model.reading.copying import evaluated

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", PYMC)
def test_pymc(name):
    make, settings, contexts = PYMC[name]
    model = make()
    _, problem, rows = convert(model, **settings)
    assert problem.contexts.names == contexts
    assert len(rows) == max(len(evaluated(model.rvs_to_values[rv])) for rv in model.observed_RVs)


@pytest.mark.parametrize("name", BAMBI)
def test_bambi(name):
    _, problem, rows = convert(bambi_model(name), **bambi_settings(name))
    assert problem.arms.index[rows.arm].tolist() == TABLE["design"].tolist()
    given = problem.contexts.to_frame(rows.contexts).drop(columns="total", errors="ignore")
    assert given.to_dict("list") == TABLE[list(given)].to_dict("list")
