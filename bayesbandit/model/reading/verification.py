"""Compare the supports, values, likelihood and draws that we derived with PyMC's own."""

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import Variable

from bayesbandit.errors import ModelError
from bayesbandit.graph.axes import Picker
from bayesbandit.graph.program import compile_batched
from bayesbandit.graph.simplify import simplify
from bayesbandit.model.distributions.families import is_discrete, support_of
from bayesbandit.model.reading.probes import Points
from bayesbandit.model.reading.refusals import ask_for_value, misread
from bayesbandit.schema.labels import listing
from bayesbandit.schema.rows import Rows

if TYPE_CHECKING:
    from bayesbandit.model.reading.model_graph import ModelGraph

LOG_DENSITY_ERROR = 1e-6
DRAWS, _STRAYS = 32, 0.25
# Distances from a mean, in units of its size. The distribution function on this grid pins the
# mean down to 3% of the mean deviation.
_DISTANCES = 1.06 ** np.arange(-400, 401)
_GRID = np.concatenate([-_DISTANCES[::-1], [0.0], _DISTANCES])
_MEAN_ERROR = 1e-3
# A distribution function says little of a tail that holds less than this.
_FAINT = 1e-10
# The mass that may lie beyond the grid, where it would count 1e10 times over.
_UNSEEN = 1e-14


def verify_supports(model: "ModelGraph") -> None:
    """What PyMC draws, and finds possible, lies within the bounds that we hold it to."""
    probes = model.probes
    drawn = dict(zip(model.latents, model.layout.split(probes.parameters), strict=True))
    for rv, draws in (drawn | probes.drawn_outcomes).items():
        lower, upper = model.range_of(rv)
        if (outside := _outside(rv, draws, lower, upper)).any():
            value = rv.type()
            logp = probes.evaluate(pm.logp(rv, value, warn_rvs=False), {value: draws})
            if (outside.T & np.isfinite(logp).T).any():
                raise misread(f"the support of {rv.name!r}", f"{draws[outside][0]:g} impossible")


def verify_prior_draws(model: "ModelGraph", draws: np.ndarray) -> None:
    for rv, own in zip(model.latents, model.layout.split(draws), strict=True):
        outside = _outside(rv, own, *model.range_of(rv)) | np.isnan(own)
        # PyMC's own way of drawing goes astray now and then.
        if (outside.mean(axis=0) > _STRAYS).any():
            raise misread(f"the draws of {rv.name!r}", f"the impossible {own[outside][0]:g}")


def verify_draws(model: "ModelGraph", draw: Callable[..., np.ndarray]) -> None:
    """Our outcomes lie in the support wherever PyMC's do."""
    probes, rng = model.probes, np.random.default_rng(0)
    limits = {}
    for outcome in model.outcomes:
        # The limits of one that needs others move with their draws.
        ends = model.range_of(outcome.rv) if outcome.needs else support_of(outcome.rv)
        lower, upper = (probes.evaluate(pt.as_tensor(end)) for end in ends)
        is_sound = ~_outside(outcome.rv, probes.drawn_outcomes[outcome.rv], lower, upper)
        limits[outcome.rv] = lower, upper, is_sound
    for i in range(len(probes)):
        try:
            flat = draw(rng, probes.parameters[i, None], probes.contexts[i, None], DRAWS)
        except ModelError:
            continue
        for rv, draws in zip(limits, model.outcome_layout.split(flat), strict=True):
            lower, upper, is_sound = (array[i] for array in limits[rv])
            if (outside := _outside(rv, draws, lower, upper) & is_sound).any():
                raise misread(f"the draws of {rv.name!r}", f"the impossible {draws[outside][0]:g}")


@np.errstate(invalid="ignore")
def _outside(rv: Variable, draws: np.ndarray, lower: Any, upper: Any) -> np.ndarray:
    slack = np.finfo("float32").resolution * np.abs(draws)
    return (draws + slack < lower) | (draws - slack > upper) | (is_discrete(rv) & (draws % 1 > 0))


def verify_likelihood(
    model: "ModelGraph", ours: Callable[[int, Rows], np.ndarray], given: Points | None = None
) -> None:
    """``ours`` gives the log probability of each of some rows, at the probe of that number."""
    probes = model.probes
    found = [ours(point, probes.rows(point)) for point in range(len(probes))]
    logp = pt.add(*model.logps.values())[probes.arms]
    if case := probes.disagreement(logp, np.array(found), given, LOG_DENSITY_ERROR):
        names = listing([outcome.name for outcome in model.outcomes])
        raise misread(f"the likelihood of {names}", f"a log probability of {case}")


def verify_value(model: "ModelGraph", written: Variable | None) -> None:
    """Compare with the graph as it was written, or else with PyMC's distribution function."""
    probes = model.probes
    # Two draws for each context, so that both axes of a batch are tried.
    pairs = np.stack([probes.parameters, probes.parameters[::-1]], axis=1)
    values = model.values(pairs, probes.contexts)[:, 0]
    if written is not None:
        if case := probes.disagreement(written, values):
            raise misread("what an arm is worth", case)
        return
    # PyMC lacks some distribution functions, and has others only for one value at a time.
    with suppress(NotImplementedError, TypeError):
        # One point alone may lie where PyMC's distribution function has lost its precision.
        if (_is_not_mean(model, values).mean(axis=0) > 0.5).any():
            raise ask_for_value(model.outcome.name, "has a mean that cannot be worked out reliably")


@np.errstate(all="ignore")
def _is_not_mean(model: "ModelGraph", values: np.ndarray) -> np.ndarray:
    """Shaped (point, arm). Mass between two points of a grid lies at one or the other at worst."""
    probes, arms = model.probes, model.probes.arms
    means = values[:, arms, None]
    sizes = np.where(means, np.abs(means), 1.0)
    grid = np.floor(means + sizes * _GRID) if model.support.is_discrete else means + sizes * _GRID
    outcome = pt.dscalar()
    logcdf = pm.logcdf(
        model.with_inputs(model.outcome), pt.full(len(model.arms), outcome), warn_rvs=False
    )
    batches = dict.fromkeys(model.inputs, (None, 1, 1)) | {
        model.arm: (1, None, 1),
        outcome: (None,) * 3,
    }
    program = compile_batched(batches, simplify([Picker(model.arm, {})(simplify([logcdf])[0], 0)]))
    inputs = model.layout.split(probes.parameters[:, None, None])
    inputs += model.contexts.layout.split(probes.contexts[:, None, None])
    below = np.exp(np.broadcast_to(program(*inputs, arms[None, :, None], grid)[0], grid.shape))

    mass, offsets = np.diff(below), (grid - means) / sizes
    most = mass * offsets[..., 1:]
    least = mass * (offsets[..., :-1] + model.support.is_discrete / sizes)
    is_faint = np.minimum(below, 1 - below) < _FAINT
    is_known = (
        (np.abs(mass.sum(axis=-1) - 1) < _UNSEEN)
        & (mass.min(axis=-1) > -_FAINT)
        & (np.abs(most * (is_faint[..., 1:] & is_faint[..., :-1])).sum(axis=-1) < _MEAN_ERROR)
        & ~is_faint[..., len(_DISTANCES)]
    )
    is_off = (least.sum(axis=-1) > _MEAN_ERROR) | (most.sum(axis=-1) < -_MEAN_ERROR)
    lower, upper = (probes.evaluate(end)[:, arms, None] for end in support_of(model.outcome))
    is_beyond = (means + _MEAN_ERROR * sizes < lower) | (means - _MEAN_ERROR * sizes > upper)
    return (is_known & is_off) | (is_beyond & (lower <= upper))[..., 0]
