"""Convert a model of any kind that has data, and prove the result."""

import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pymc as pm

from bayesbandit.convert.formulas import refuse_fractions, with_data
from bayesbandit.convert.ordinary import one_round
from bayesbandit.convert.proof import prove
from bayesbandit.convert.worth import ExpectedReward
from bayesbandit.errors import DataError, ModelError
from bayesbandit.model.context_uses import unwrapped
from bayesbandit.model.problem import Problem, read_model
from bayesbandit.model.reading.copying import evaluated
from bayesbandit.model.reading.dims import lowered
from bayesbandit.model.reading.origin import Origin
from bayesbandit.model.reading.refusals import working_on
from bayesbandit.schema.labels import listing
from bayesbandit.schema.names import RESERVED
from bayesbandit.schema.rows import Rows


class Converted(NamedTuple):
    """A model of one round, its reading, and the rounds that the source had seen."""

    model: pm.Model
    problem: Problem
    rows: Rows


def is_bambi(model: object) -> bool:
    return "bambi" in sys.modules and isinstance(model, sys.modules["bambi"].Model)


def convert(source: Any, arm: str, expected_reward: ExpectedReward = None) -> Converted:
    if not isinstance(arm, str):
        raise TypeError(
            f"arm must be the name of the data that holds each row's arm, not {arm!r:.80}."
        )
    if not isinstance(expected_reward, str | Mapping | None):
        raise TypeError(f"expected_reward must be a name or a dict, not {expected_reward!r:.80}.")
    with working_on("The model"):
        if is_bambi(source):
            ordinary, index, origin, original, names = with_data(
                source, arm, expected_reward is not None
            )
        else:
            original = ordinary = lowered(source)
            index, origin, names = arm, Origin(), {}
            for rv in ordinary.observed_RVs:
                refuse_fractions(rv.name, rv, evaluated(unwrapped(ordinary.rvs_to_values[rv])))
        levels = next((given.labels for given in origin.levels.values()), None)
        found = one_round(ordinary, index, expected_reward, levels)
    if taken := [name for name in found.contexts if name.removesuffix("_") in RESERVED]:
        raise ModelError(
            f"A context cannot be named {taken[0].removesuffix('_')!r}, which is a column of every "
            "history. Rename it."
        )
    if isinstance(expected_reward, Mapping):
        expected_reward = {str(key): float(number) for key, number in expected_reward.items()}
    settings = {"arm": arm, "expected_reward": expected_reward, "levels": [*map(str, levels or ())]}
    found.model.converted_from = replace(origin, settings=settings)
    problem = read_model(found.model, found.contexts, outcomes=found.outcomes)

    shape = found.arms.shape
    rows = Rows(
        found.arms,
        problem.outcomes.layout.join(found.outcomes.values(), shape),
        problem.contexts.layout.join(found.contexts.values(), shape),
        np.ones(shape),
    )
    is_seen = ~np.isnan(rows.outcomes).all(axis=1)
    rows = rows[is_seen]
    try:
        problem.contexts.check(rows.contexts)
        problem.outcomes.check(rows)
    except DataError as error:
        raise DataError(error.problem, int(np.flatnonzero(is_seen)[error.row or 0])) from None
    position = is_seen.cumsum() - 1
    places = {k: (names.get(name, name), position[at]) for k, (name, at) in found.places.items()}
    parts = {own: names.get(name, name) for own, name in found.parts.items()}
    with working_on("The model"):
        prove(original, problem, rows, places, parts)
    return Converted(found.model, problem, rows)


def converted_like(model: object, settings: Mapping[str, Any]) -> Problem | None:
    """With the settings of an earlier conversion. None for a model that needs none."""
    is_observed = (
        isinstance(model, pm.Model)
        and model.observed_RVs
        and settings.get("arm") in model.named_vars
    )
    if not (settings and (is_bambi(model) or is_observed)):
        return None
    problem = convert(model, settings["arm"], settings["expected_reward"]).problem
    if (levels := problem.origin.settings["levels"]) != settings["levels"]:
        raise DataError(
            f"The response has the levels {listing(settings['levels']) or 'of a number'} in the "
            f"history, but {listing(levels) or 'of a number'} in the model. Give it the same ones."
        )
    return problem
