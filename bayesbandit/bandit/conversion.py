"""Make a bandit of the regression that a user already has."""

from collections.abc import Hashable, Mapping
from importlib import import_module
from types import ModuleType
from typing import Any

import pandas as pd
import pymc as pm

from bayesbandit.bandit.live import Bandit
from bayesbandit.convert.formulas import propensities
from bayesbandit.convert.sources import Converted, convert
from bayesbandit.errors import ModelError
from bayesbandit.output import spinner


@spinner("Converting")
def from_pymc(
    model: pm.Model,
    *,
    arm: str,
    expected_reward: str | Mapping[Hashable, float] | None = None,
    **settings: Any,
) -> Bandit:
    """A bandit that has seen the data of an ordinary PyMC model.

    The observed variables become the outcomes, and the other ``pm.Data`` with a value for each row
    become the contexts. The model itself is left as it is.

    Parameters
    ----------
    model : pymc.Model
    arm : str
        The ``pm.Data`` that says which arm each row played.
    expected_reward : str or dict, optional
        What an arm is worth, where that is not the outcome's mean: the name of a variable, or a
        dict with a weight for each of several outcomes, or for each level of a categorical one.
    **settings
        ``policy``, ``inference``, ``discount``, ``period`` and ``random_seed``, as for ``Bandit``.

    Examples
    --------
    >>> with pm.Model(coords={"design": ["old", "new"]}) as model:
    ...     shown = pm.Data("shown", [0, 1, 1, 0])
    ...     p = pm.Beta("p", 1, 1, dims="design")
    ...     clicked = pm.Bernoulli("clicked", p[shown], observed=[0, 1, 1, 0])
    >>> from_pymc(model, arm="shown").arms
    ['old', 'new']
    """
    if not isinstance(model, pm.Model):
        raise TypeError(
            f"Expected a pymc.Model, not {_kind(model)}. For a Bambi model, use from_bambi."
        )
    return _having_seen(convert(model, arm, expected_reward), settings)


@spinner("Converting")
def from_bambi(
    model: Any,
    *,
    arm: str,
    expected_reward: str | Mapping[Hashable, float] | None = None,
    **settings: Any,
) -> Bandit:
    """A bandit that has seen the data of a ``bambi.Model``, with the priors that Bambi gave it.

    Contexts and logs are then plain rows, with the formula's own columns and labels. A column
    ``propensity`` is kept for ``evaluate``.

    Parameters
    ----------
    model : bambi.Model
    arm : str
        The column that says which arm each row played.
    expected_reward : str or dict, optional
        What an arm is worth, where that is not the response's mean: the name of one of the
        family's parameters, or a dict with a number for each level of a categorical response.
    **settings
        ``policy``, ``inference``, ``discount``, ``period`` and ``random_seed``, as for ``Bandit``.
    """
    if not isinstance(model, _bambi().Model):
        raise TypeError(
            f"Expected a bambi.Model, not {_kind(model)}. For a PyMC model, use from_pymc."
        )
    return _having_seen(convert(model, arm, expected_reward), settings, propensities(model))


def bambi_model(formula: str, data: pd.DataFrame, family: str) -> Any:
    """A ``bambi.Model`` with its default priors, or its complaint as a ``ModelError``."""
    bambi = _bambi()
    text = [name for name, column in data.items() if pd.api.types.is_string_dtype(column)]
    try:
        return bambi.Model(formula, data.astype(dict.fromkeys(text, "category")), family=family)
    except KeyError as error:
        raise ModelError(
            f"The formula uses {error}, which the data lack. They have {[*map(str, data)]}."
        ) from None
    except Exception as error:
        raise ModelError(f"Bambi cannot make a model of {formula!r}: {error}") from error


def _bambi() -> ModuleType:
    try:
        return import_module("bambi")
    except ImportError as error:
        raise ImportError("Formulas need Bambi: pip install 'bayesbandit[bambi]'.") from error


def _kind(model: object) -> str:
    return f"{type(model).__module__.partition('.')[0]}.{type(model).__name__}"


def _having_seen(
    converted: Converted, settings: dict[str, Any], propensity: pd.Series | None = None
) -> Bandit:
    model, problem, rows = converted
    contexts, outcomes = problem.contexts, problem.outcomes
    if fixed := sorted({"context", "outcomes"} & settings.keys()):
        raise TypeError(f"A converted model has its own {fixed[0]}, so leave out {fixed[0]}=.")
    bandit = Bandit(model, context=contexts.names, outcomes=outcomes.names, **settings)
    if len(rows):
        seen = problem.schema.frame(rows, {})
        bandit.update_from(
            seen if propensity is None else seen.assign(propensity=propensity), arm="arm"
        )
    return bandit
