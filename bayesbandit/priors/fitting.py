"""Learn the prior of the next experiment: sample the shared variables, and sum up their draws.

The draws are summed up by one Normal variable, ``learnt``, in the coordinates that PyMC samples in.
A coordinate that is clearly not Normal, or is the log of a loosely known scale, is bent: its normal
score z gains multiples of log Φ(z) and -log Φ(-z). They make its tails exponential, as a power law
is on a log scale, and keep the order of the draws. A bend slows the model and ends its conjugacy.
"""

import warnings
from collections.abc import Callable, Iterable, Sequence
from itertools import count, product
from operator import mul
from typing import Any, NamedTuple

import arviz as az
import numpy as np
import nutpie
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pymc.model.fgraph import fgraph_from_model, model_deterministic, model_from_fgraph
from pytensor.graph import Variable
from pytensor.graph.replace import graph_replace
from scipy import optimize, special, stats

from bayesbandit.errors import InferenceError, ModelError, whole_number
from bayesbandit.graph.nodes import depends_on
from bayesbandit.inference.density.coordinates import StandardisedPrior
from bayesbandit.log.reading import Table
from bayesbandit.model.problem import Problem, read_model
from bayesbandit.model.reading.copying import copying, without_initial_values
from bayesbandit.model.sharing import split_shared
from bayesbandit.output import spinner
from bayesbandit.priors.hierarchy import Experiments, Hierarchy, read_past
from bayesbandit.randomness import RandomSeed, derived_seed, root_seed
from bayesbandit.schema.fields import Layout

_COLUMNS = ["arm", "reward", "trials", "context", "repeats", "mean", "sd", "check_sums"]
# A fit is in doubt past any of these: R-hat, effective draws, and the share that diverged.
_MOST_R_HAT, _LEAST_EFFECTIVE, _MOST_DIVERGING = 1.05, 100, 0.005
# Acceptance rates for further fits. Steps diverge in a heavy tail, and cut off what is left of one.
_CAUTIOUS = 0.95, 0.997
# A covariance is too noisy to serve as a prior with fewer draws for each coordinate.
_DRAWS_PER_COORDINATE = 10
# A few hundred effective draws of a Normal variable seldom show more skew than this, or more than
# twice as much kurtosis.
_CLEAR_SKEW = 0.4
_LOOSE = 0.25  # With less spread in a log, a slighter skew moves no 99.9% point by over 15%.


def fit_prior(
    model: pm.Model,
    past: Table,
    *,
    shared: Iterable[str],
    experiment: str = "experiment",
    point: bool = False,
    outcomes: Sequence[str] | None = None,
    draws: int = 1000,
    chains: int = 4,
    random_seed: RandomSeed = None,
    progressbar: bool = False,
    **columns: Any,
) -> pm.Model:
    """The model for the next experiment, with a prior learnt from past ones.

    Parameters
    ----------
    model : pymc.Model
        One round of one experiment, as for ``Bandit``. It is left as it is.
    past : DataFrame or path
        The rounds or totals of all past experiments.
    shared : list of str
        The variables that experiments have in common. Each draws the others anew.
    experiment : str
        The column that says which experiment a row belongs to.
    point : bool
        Fix the shared variables at their posterior medians, which can restore a conjugate path.
    outcomes : list of str, optional
        As for ``Bandit``.
    draws, chains : int
        Of NUTS.
    random_seed : int or numpy.random.Generator, optional
        Makes the result repeatable.
    progressbar : bool
        Show one on standard error.
    **columns
        ``arm``, ``reward``, ``trials``, ``repeats``, ``mean``, ``sd`` and ``check_sums``, as for
        ``update_from``. ``context`` declares the contexts: a list, or a dict of their columns.

    Returns
    -------
    pymc.Model
        The shared variables have their posterior as their prior. Its attribute ``idata`` holds
        their draws and the sampler's statistics, for ArviZ.
    """
    if unknown := [name for name in columns if name not in _COLUMNS]:
        raise TypeError(f"fit_prior has no option {unknown[0]!r}. The table's are {_COLUMNS}.")
    draws, chains = (
        whole_number("draws", draws, _DRAWS_PER_COORDINATE),
        whole_number("chains", chains, 2),
    )
    seed = root_seed(random_seed)
    problem = read_model(model, columns.get("context"), outcomes=outcomes)
    if problem.moves:
        raise ModelError("fit_prior takes no times. Leave out the model's next_ variables.")
    sharing = split_shared(problem, shared)
    hierarchy = Hierarchy(problem, sharing, problem.prior)
    if not point and (needed := _DRAWS_PER_COORDINATE * hierarchy.shared.size) > draws * chains:
        raise ValueError(
            f"{hierarchy.shared.size:,} shared numbers need more draws to show their correlations. "
            f"Give draws={-(-needed // chains)}, or point=True."
        )
    table = read_past(past, problem, hierarchy.takes_any_arms, experiment, **columns)

    settings: dict[str, Any] = {"draws": draws, "chains": chains, "progress_bar": progressbar}
    fits = [_sample(problem, hierarchy, table, derived_seed(seed, "written"), settings)]
    # With little data in each experiment, a centred hierarchy is a funnel. Chains can miss its
    # neck with only a few divergences to show for it.
    form = StandardisedPrior(problem.graph, problem.prior)
    if form.changed and any(_trouble(fits[0][1])):
        other = Hierarchy(problem, sharing, form)
        if other.takes_any_arms == hierarchy.takes_any_arms:
            for rate in _CAUTIOUS:
                settings |= {"target_accept": rate}
                fit = _sample(problem, other, table, derived_seed(seed, "standard"), settings)
                fits.append(fit)
                if not _trouble(fit[1])[1]:
                    break
    free, idata = min(fits, key=lambda fit: _trouble(fit[1]))
    if doubts := _doubts(idata):
        warnings.warn(
            f"The fit may be wrong: {', and '.join(doubts)}. Give more draws, or narrower priors "
            "on the shared variables. The result's idata has the details.",
            stacklevel=2,
        )

    if point:
        middle = hierarchy.constrained(np.median(free, axis=0)[None])
        result = with_fixed(model, {name: value[0] for name, value in middle.items()})
    else:
        kinds = [np.array(bool(model.rvs_to_transforms[model[n]])) for n in hierarchy.shared.shapes]
        [is_transformed] = hierarchy.shared.join(kinds, (1,)) > 0
        result = with_prior(model, hierarchy.shared, summarise(free, is_transformed))
    result.idata, result.outcomes = idata, list(problem.outcomes.names)
    if hasattr(model, "contexts"):
        result.contexts = model.contexts
    return result


@spinner("Fitting")
def _sample(
    problem: Problem, hierarchy: Hierarchy, past: Experiments, seed: int, settings: dict[str, Any]
) -> tuple[np.ndarray, xr.DataTree]:
    """Unconstrained draws of the shared variables, and the fit for ArviZ. The rest are not kept."""
    density, size = hierarchy.density(past), hierarchy.shared.size

    def start(seed: int) -> np.ndarray:
        jitter = np.random.default_rng(seed).uniform(-0.5, 0.5, len(density.centre))
        return density.centre + np.minimum(density.spread, 2) * jitter

    compiled = nutpie.compiled_pyfunc.from_pyfunc(
        len(density.centre),
        lambda: density.function,
        lambda *seeds: lambda point: {"free": point[:size].copy()},
        [np.dtype(float)],
        [(size,)],
        ["free"],
        make_initial_point_fn=start,
    )
    # A blocking call would answer Ctrl-C with the draws so far.
    sampler = nutpie.sample(
        compiled, seed=seed % 2**63, save_warmup=False, blocking=False, **settings
    )
    try:
        trace = sampler.wait()
    except KeyboardInterrupt:
        sampler.cancel()
        raise
    except RuntimeError as error:
        raise InferenceError(
            "NUTS found no parameters under which the past rounds are possible. Check them against "
            "the model, and give it a likelihood whose range does not depend on its parameters."
        ) from error
    shape = trace.posterior["free"].shape[:2]
    free = hierarchy.unconstrained(trace.posterior["free"].values.reshape(-1, size))
    named = hierarchy.constrained(free)
    source = problem.graph.source
    idata = az.from_dict(
        {"posterior": {name: v.reshape(shape + v.shape[1:]) for name, v in named.items()}},
        coords={dim: list(labels) for dim, labels in source.coords.items() if labels is not None},
        dims={
            n: list(source.named_vars_to_dims[n]) for n in named if n in source.named_vars_to_dims
        },
    )
    idata["sample_stats"] = trace["sample_stats"]
    return free, idata


def _trouble(idata: xr.DataTree) -> tuple[int, int]:
    """How many doubts there are, and how many divergences."""
    return len(_doubts(idata)), int(idata["sample_stats"]["diverging"].sum())


@np.errstate(invalid="ignore", divide="ignore")
def _doubts(idata: xr.DataTree) -> list[str]:
    posterior = idata["posterior"].to_dataset()
    r_hat = float(az.rhat(posterior).max().to_dataarray().max())
    effective = float(az.ess(posterior).min().to_dataarray().min())
    diverging = float(idata["sample_stats"]["diverging"].mean())
    checks = {
        f"R-hat reaches {r_hat:.2f}": r_hat <= _MOST_R_HAT,
        f"a variable has only {effective:.0f} effective draws": effective >= _LEAST_EFFECTIVE,
        f"{diverging:.1%} of the draws diverged": diverging <= _MOST_DIVERGING,
    }
    return [doubt for doubt, is_fine in checks.items() if not is_fine]


class BentNormal(NamedTuple):
    """A Normal distribution. ``bends`` has the coefficients of ``_basis`` for some coordinates."""

    mean: np.ndarray
    covariance: np.ndarray
    bends: dict[int, np.ndarray]


def _basis(score: Any, log_cdf: Callable[[Any], Any]) -> list[Any]:
    return [score**0, score, log_cdf(score), -log_cdf(-score)]


def summarise(draws: np.ndarray, is_transformed: np.ndarray | bool = False) -> BentNormal:
    """Of draws shaped (draw, coordinate)."""
    straight, bends = draws.copy(), {}
    oddity = np.maximum(abs(stats.skew(draws)), stats.kurtosis(draws) / 2)
    is_loose = is_transformed & (draws.std(axis=0) > _LOOSE)
    for i in np.flatnonzero(is_loose | (oddity > _CLEAR_SKEW)).tolist():
        score = special.ndtri((stats.rankdata(draws[:, i]) - 0.5) / len(draws))
        basis = np.column_stack(_basis(score, special.log_ndtr))
        bends[i] = optimize.lsq_linear(basis, draws[:, i], ([-np.inf, 0, 0, 0], np.inf)).x
        straight[:, i] = draws[:, i].mean() + draws[:, i].std() * score
    return BentNormal(straight.mean(axis=0), np.atleast_2d(np.cov(straight.T)), bends)


def with_fixed(model: pm.Model, values: dict[str, np.ndarray]) -> pm.Model:
    """A copy in which these variables are constants.

    ``pm.do`` would make them ``pm.Data``, which a bandit would take for contexts.
    """
    with copying():
        copy = _without_evidence(model, values)
        graph, copies = fgraph_from_model(copy)
        for name, value in values.items():
            old = copies[copy[name]]
            fixed = old.type.filter_variable(pt.constant(value, dtype=old.dtype)).copy()
            graph.replace(old, model_deterministic(fixed, name, *old.owner.op.dims))
        return model_from_fgraph(graph, mutate_fgraph=True)


def with_prior(model: pm.Model, shared: Layout, summary: BentNormal) -> pm.Model:
    """A copy in which the shared variables are worked out from ``learnt``."""
    with copying(), _without_evidence(model, shared.shapes) as copy:
        taken = {*copy.named_vars, *copy.coords}
        names = (f"learnt_{i}".removesuffix("_1") for i in count(1))
        name = next(n for n in names if taken.isdisjoint([n, f"{n}_element"]))
        mean, covariance, bends = summary
        scale = np.sqrt(covariance.diagonal())
        if shared.size == 1:
            learnt = pm.Normal(name, mean[0], scale[0])[None]
        else:
            copy.add_coord(f"{name}_element", _labels(copy, shared))
            learnt = pm.MvNormal(name, mean, covariance, dims=f"{name}_element")
        graphs: dict[Variable, Variable] = {}
        for rv in (rv for rv in copy.free_RVs if rv.name in shared.shapes):
            where, shape = shared.slices[rv.name], shared.shapes[rv.name]
            free = learnt[where if shape else where.start]
            if bent := [i for i in bends if where.start <= i < where.stop]:
                terms = _basis((learnt[bent] - mean[bent]) / scale[bent], _log_cdf)
                curved = sum(map(mul, terms, np.array([bends[i] for i in bent]).T))
                free = learnt[bent].set(curved)[where if shape else where.start]
            free = free.reshape(shape) if len(shape) > 1 else free
            if (transform := copy.rvs_to_transforms[rv]) is not None:
                free = transform.backward(free, *rv.owner.inputs)
                [free] = graph_replace([free], graphs, strict=False) if graphs else [free]
            graphs[rv] = pt.specify_shape(free, rv.type.shape).astype(rv.dtype)
    with copying():
        return pm.do(copy, graphs)


def _log_cdf(score: Variable) -> Variable:
    return pm.logcdf(pm.Normal.dist(), score)


def _without_evidence(model: pm.Model, shared: Iterable[str]) -> pm.Model:
    """A copy without the Potentials and data on these variables, which their posterior holds."""
    graph, copies = fgraph_from_model(without_initial_values(model))
    for term in (*model.potentials, *model.observed_RVs):
        if depends_on([term], [model[name] for name in shared]):
            graph.remove_output(graph.outputs.index(copies[term]))
    return model_from_fgraph(graph, mutate_fgraph=True)


def _labels(model: pm.Model, shared: Layout) -> list[str]:
    labels = []
    for name, shape in shared.shapes.items():
        coords = [model.coords.get(dim) or () for dim in model.named_vars_to_dims.get(name, ())]
        fits = tuple(map(len, coords)) == shape
        value = model.rvs_to_values[model[name]].name
        for index in product(*(coords if fits else map(range, shape))):
            labels.append(f"{value}[{', '.join(map(str, index))}]" if index else value)
    return labels
