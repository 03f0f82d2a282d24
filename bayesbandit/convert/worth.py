"""What an arm of a converted model is worth, where that is not simply the outcome's mean."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from math import isfinite
from numbers import Real
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.censored import CensoredRV
from pytensor.graph import Variable, ancestors
from pytensor.graph.replace import graph_replace

from bayesbandit.errors import ModelError
from bayesbandit.graph.nodes import depends_on, static_shape
from bayesbandit.graph.pymc_internals import AnyMixtureRV
from bayesbandit.model.distributions.custom import is_censored_by_status
from bayesbandit.model.distributions.families import parameters_of
from bayesbandit.model.distributions.means import Mean, NoMeanError
from bayesbandit.model.reading.fields import unwrapped
from bayesbandit.schema.labels import listing

type ExpectedReward = str | Mapping[str, float] | None
"""A variable's name, or a number for each of some outcomes, or for each level of one."""

_COUNTS = (pm.Binomial, pm.BetaBinomial, pm.Multinomial, pm.DirichletMultinomial)
_ASK = "Say what an arm is worth with expected_reward="


def checked_worth(worth: Any) -> ExpectedReward:
    """As it is saved: a dict has text for its keys, and floats."""
    if worth is None or isinstance(worth, str):
        return worth
    numbers = worth.values() if isinstance(worth, Mapping) else ()
    if not (numbers and all(isinstance(n, Real) and isfinite(n) for n in numbers)):
        raise TypeError(f"expected_reward must be a name or a dict of numbers, not {worth!r:.80}.")
    return {str(key): float(number) for key, number in worth.items()}


def value_of(
    outcomes: Mapping[str, Variable],
    worth: ExpectedReward,
    latents: Sequence[Variable],
    contexts: Sequence[Variable],
    levels: Sequence[Hashable] | None,
) -> Variable | None:
    """None where the plain mean will do."""
    if worth is None and len(outcomes) > 1:
        raise ModelError(
            f"The model has several outcomes, {listing(list(outcomes))}. {_ASK}: the name of one "
            "of them or of a pm.Deterministic, or a dict with a weight for each."
        )
    # PyMC's densities, which some means are made from, would mistake the parameters for draws.
    inputs = {rv: pt.tensor(dtype=rv.dtype, shape=static_shape(rv)) for rv in latents}
    graphs = graph_replace(list(outcomes.values()), inputs, strict=False)
    rvs = dict(zip(outcomes, graphs, strict=True))
    [(name, rv), *others] = rvs.items()
    weights = worth if isinstance(worth, Mapping) else {worth or name: 1.0}
    is_binary = isinstance(rv.owner.op, pm.Bernoulli) and name not in weights
    if not others and (rv.ndim == 2 or isinstance(rv.owner.op, pm.Categorical) or is_binary):
        p = _mean(name, rv, inputs.values(), contexts)[0] if rv.ndim == 2 else parameters_of(rv)[0]
        shares = pt.stack([1 - p, p], axis=-1) if is_binary and rv.ndim == 1 else p
        value = pt.full(static_shape(rv)[:1], _by_level(name, shares, worth, levels))
    else:
        value = 0
        for name, weight in weights.items():
            mean, is_plain = _mean(name, _amount(name, rvs), inputs.values(), contexts)
            if is_plain and not others and weights == {name: 1}:
                return None
            value += weight * _averaged(name, mean, rvs)
    return graph_replace(value, {new: old for old, new in inputs.items()}, strict=False)


def trials_of(rv: Variable) -> list[Variable]:
    """The number of trials of a count, or of the counts that it is a mixture of."""
    if isinstance(rv.owner.op, AnyMixtureRV):
        return [n for part in rv.owner.inputs[2:] for n in trials_of(part)]
    return parameters_of(rv)[:1] if isinstance(rv.owner.op, _COUNTS) else []


def _amount(name: str, outcomes: Mapping[str, Variable]) -> Variable:
    if (rv := outcomes.get(name)) is None:
        raise ModelError(
            f"expected_reward has {name!r}, but the outcomes are {listing([*outcomes])}."
        )
    if rv.ndim > 1 or isinstance(rv.owner.op, pm.Categorical):
        raise ModelError(f"{name!r} is a category or a vector. {_ASK} a pm.Deterministic's name.")
    return rv


def _by_level(
    name: str, shares: Variable, worth: ExpectedReward, levels: Sequence[Hashable] | None
) -> Variable:
    levels = levels or range(static_shape(shares)[-1])
    if worth is None and len(levels) == 1:
        return shares[:, 0]
    if not isinstance(worth, Mapping) or sorted(worth) != sorted(map(str, levels)):
        example = ", ".join(f"{level!r}: ..." for level in levels)
        raise ModelError(
            f"{name!r} is a category or a vector, not one amount. {_ASK}{{{example}}}."
        )
    return (shares * np.array([worth[str(level)] for level in levels])).sum(axis=-1)


def _mean(
    name: str, whole: Variable, parameters: Iterable[Variable], contexts: Sequence[Variable]
) -> tuple[Variable, bool]:
    """With whether it is the plain one, which a model's reader would take."""
    # How long a row was watched, or how many trials it sums, is nothing to do with its arm.
    is_cut = isinstance(whole.owner.op, CensoredRV) and depends_on(whole.owner.inputs[1:], contexts)
    rv = parameters_of(whole)[0] if is_cut or is_censored_by_status(whole) else whole
    single = {n: pt.ones(n.type.shape, n.dtype) for n in trials_of(rv) if unwrapped(n) in contexts}
    try:
        mean = Mean(rv)
    except NoMeanError as error:
        raise ModelError(f"{name!r} {error}. {_ASK} the name of a variable.") from None
    # The centre of a Student's t is its mean whenever it has one.
    is_unsure = depends_on(mean.tail_indices, parameters)
    if (is_unsure and not isinstance(rv.owner.op, pm.StudentT)) or mean.is_ambiguous:
        raise ModelError(f"{name!r} may have no mean. {_ASK} the name of a variable.")
    graph = graph_replace(mean.graph, single, strict=False) if single else mean.graph
    return graph, rv is whole and not single and not is_unsure


def _averaged(name: str, mean: Variable, outcomes: Mapping[str, Variable]) -> Variable:
    """Over the outcomes that it depends on, each before those that it depends on in turn."""
    while parents := {rv: other for other, rv in outcomes.items() if depends_on([mean], [rv])}:
        rv = max(parents, key=lambda rv: len(set(ancestors([rv]))))
        if not isinstance(rv.owner.op, pm.Bernoulli):
            raise ModelError(
                f"The mean of {name!r} depends on {parents[rv]!r}. {_ASK} the name of a "
                "pm.Deterministic of the parameters."
            )
        no, yes = (
            graph_replace(mean, {rv: pt.constant(np.full(static_shape(rv), k, rv.dtype))})
            for k in (0, 1)
        )
        [p] = parameters_of(rv)
        mean = p * yes + (1 - p) * no
    return mean
