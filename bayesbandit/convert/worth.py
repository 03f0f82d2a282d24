"""What an arm of a converted model is worth, where that is not simply the outcome's mean."""

from collections.abc import Hashable, Mapping, Sequence
from numbers import Real

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.censored import CensoredRV
from pytensor.graph import Variable
from pytensor.graph.replace import graph_replace

from bayesbandit.errors import ModelError
from bayesbandit.graph.nodes import depends_on, static_shape
from bayesbandit.graph.pymc_internals import AnyMixtureRV
from bayesbandit.model.distributions.custom import is_censored_by_status
from bayesbandit.model.distributions.families import parameters_of
from bayesbandit.model.distributions.means import Mean, NoMeanError
from bayesbandit.model.reading.fields import unwrapped
from bayesbandit.schema.labels import listing

type ExpectedReward = str | Mapping[Hashable, float] | None
"""A variable's name, or a number for each of some outcomes, or for each level of one."""

_COUNTS = (pm.Binomial, pm.BetaBinomial, pm.Multinomial, pm.DirichletMultinomial)
_ASK = "Say what an arm is worth with expected_reward="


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
    means = _Means(dict(zip(outcomes, graphs, strict=True)), list(inputs.values()), contexts)
    [first, *others] = outcomes
    weights = {worth or first: 1.0} if worth is None or isinstance(worth, str) else worth
    if (
        not isinstance(weights, Mapping)
        or not weights
        or not all(map(_is_finite, weights.values()))
    ):
        raise TypeError(f"expected_reward must be a name or a dict of numbers, not {worth!r:.80}.")

    is_binary = isinstance(outcomes[first].owner.op, pm.Bernoulli) and first not in weights
    if not others and (means.has_levels(first) or is_binary):
        value = means.by_level(first, worth, levels)
    elif unknown := [name for name in weights if name not in outcomes]:
        raise ModelError(
            f"expected_reward has {listing(unknown)}, but the outcomes are {listing([*outcomes])}."
        )
    else:
        value = sum(weight * means.of(str(name)) for name, weight in weights.items())
        if means.is_plain and not others and weights == {first: 1}:
            return None
    return graph_replace(value, {new: old for old, new in inputs.items()}, strict=False)


def trials_of(rv: Variable) -> list[Variable]:
    """The number of trials of a count, or of the counts that it is a mixture of."""
    if isinstance(rv.owner.op, AnyMixtureRV):
        return [n for part in rv.owner.inputs[2:] for n in trials_of(part)]
    return parameters_of(rv)[:1] if isinstance(rv.owner.op, _COUNTS) else []


def _is_finite(number: object) -> bool:
    return isinstance(number, Real) and bool(np.isfinite(float(number)))


class _Means:
    """``is_plain`` holds until some mean differs from the one that a model's reader would take."""

    def __init__(
        self,
        outcomes: dict[str, Variable],
        parameters: list[Variable],
        contexts: Sequence[Variable],
    ) -> None:
        self._outcomes, self._parameters, self._contexts = outcomes, parameters, contexts
        self.is_plain = True

    def has_levels(self, name: str) -> bool:
        rv = self._outcomes[name]
        return rv.ndim == 2 or isinstance(rv.owner.op, pm.Categorical)

    def of(self, name: str) -> Variable:
        if self.has_levels(name) or self._outcomes[name].ndim > 1:
            raise ModelError(
                f"{name!r} is a category or a vector. {_ASK} a pm.Deterministic's name."
            )
        return self._averaged(name, self._mean(name))

    def by_level(
        self, name: str, worth: ExpectedReward, levels: Sequence[Hashable] | None
    ) -> Variable:
        rv = self._outcomes[name]
        shares = self._mean(name) if rv.ndim == 2 else parameters_of(rv)[0]
        if isinstance(rv.owner.op, pm.Bernoulli) and rv.ndim == 1:
            shares = pt.stack([1 - shares, shares], axis=-1)
        texts = [str(level) for level in levels or range(static_shape(shares)[-1])]
        if worth is None and len(texts) == 1:
            return shares[:, 0]
        given = {str(k): v for k, v in worth.items()} if isinstance(worth, Mapping) else {}
        if sorted(given) != sorted(texts):
            example = ", ".join(f"{level!r}: ..." for level in levels or range(len(texts)))
            raise ModelError(
                f"{name!r} is a category or a vector, not one amount. {_ASK}{{{example}}}."
            )
        value = (shares * np.array([float(given[text]) for text in texts])).sum(axis=-1)
        return pt.full(static_shape(rv)[:1], value)

    def _mean(self, name: str) -> Variable:
        rv = whole = self._outcomes[name]
        # How long a row was watched, or how many trials it sums, is nothing to do with its arm.
        is_cut = isinstance(rv.owner.op, CensoredRV) and depends_on(
            rv.owner.inputs[1:], self._contexts
        )
        if is_cut or is_censored_by_status(rv):
            rv = parameters_of(rv)[0]
        single = {
            n: pt.ones(n.type.shape, n.dtype)
            for n in trials_of(rv)
            if unwrapped(n) in self._contexts
        }
        try:
            mean = Mean(rv)
        except NoMeanError as error:
            raise ModelError(f"{name!r} {error}. {_ASK} the name of a variable.") from None
        # The centre of a Student's t is its mean whenever it has one.
        is_unsure = depends_on(mean.tail_indices, self._parameters)
        if (is_unsure and not isinstance(rv.owner.op, pm.StudentT)) or mean.is_ambiguous:
            raise ModelError(f"{name!r} may have no mean. {_ASK} the name of a variable.")
        self.is_plain &= rv is whole and not single and not is_unsure
        return graph_replace(mean.graph, single, strict=False) if single else mean.graph

    def _averaged(self, name: str, mean: Variable) -> Variable:
        """Over the outcomes that it depends on, each before those that it depends on in turn."""
        while parents := {k: v for k, v in self._outcomes.items() if depends_on([mean], [v])}:
            other, rv = next(
                (key, rv)
                for key, rv in parents.items()
                if not depends_on([v for v in parents.values() if v is not rv], [rv])
            )
            if not isinstance(rv.owner.op, pm.Bernoulli):
                raise ModelError(
                    f"The mean of {name!r} depends on {other!r}. {_ASK} the name of a "
                    "pm.Deterministic of the parameters."
                )
            no, yes = (
                graph_replace(mean, {rv: pt.constant(np.full(static_shape(rv), k, rv.dtype))})
                for k in (0, 1)
            )
            [p] = parameters_of(rv)
            mean = p * yes + (1 - p) * no
        return mean
