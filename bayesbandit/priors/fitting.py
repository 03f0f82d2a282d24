"""Learn the prior of the next experiment from a table of past ones."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import arviz as az
import numpy as np
import nutpie
import pandas as pd
import pymc as pm
import xarray as xr

from bayesbandit.errors import DataError, InferenceError, ModelError, whole_number
from bayesbandit.inference.density.coordinates import StandardisedPrior
from bayesbandit.log.reading import Table, read_table
from bayesbandit.log.sums import refuse_sums
from bayesbandit.log.tables import Naming, read_batch
from bayesbandit.log.totals import checked, stand_ins
from bayesbandit.model.problem import Problem, read_model
from bayesbandit.model.sharing import split_shared
from bayesbandit.output import spinner
from bayesbandit.priors import learnt
from bayesbandit.priors.hierarchy import Experiments, Hierarchy
from bayesbandit.randomness import RandomSeed, derived_seed, root_seed
from bayesbandit.schema.cells import label_texts
from bayesbandit.schema.rows import rows_of

_COLUMNS = ["arm", "reward", "trials", "context", "repeats", "mean", "sd", "check_sums"]
# A fit is in doubt past any of these: R-hat, effective draws, and the share that diverged.
_MOST_R_HAT, _LEAST_EFFECTIVE, _MOST_DIVERGING = 1.05, 100, 0.005
_CAUTIOUS = 0.95  # For a second fit. Longer steps would diverge in a heavy tail, and so cut it.
# A covariance is too noisy to serve as a prior with fewer draws for each coordinate.
_DRAWS_PER_COORDINATE = 10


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
    draws, chains = whole_number("draws", draws, 10), whole_number("chains", chains, 2)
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
            settings |= {"target_accept": _CAUTIOUS}
            fits.append(_sample(problem, other, table, derived_seed(seed, "standard"), settings))
    free, idata = min(fits, key=lambda fit: _trouble(fit[1]))
    if doubts := _doubts(idata):
        warnings.warn(
            f"The fit may be wrong: {', and '.join(doubts)}. Give more draws, or narrower priors "
            "on the shared variables. The result's idata has the details.",
            stacklevel=2,
        )

    if point:
        middle = learnt.constrained(problem, hierarchy.shared, np.median(free, axis=0)[None])
        result = learnt.with_fixed(model, {name: value[0] for name, value in middle.items()})
    else:
        result = learnt.with_prior(model, hierarchy.shared, learnt.summarise(free))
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
    named = learnt.constrained(problem, hierarchy.shared, free)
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


def read_past(
    table: Table,
    problem: Problem,
    takes_any_arms: bool,
    experiment: str,
    *,
    arm: str = "arm",
    reward: Any = None,
    context: Any = None,
    check_sums: bool = True,
    **others: str | None,
) -> Experiments:
    """If the model ``takes_any_arms``, all rows count as its first arm's, in cells of their own."""
    named = context if isinstance(context, Mapping) and context else None
    naming = Naming.of(problem, arm, reward, named, **others)
    if experiment in naming.required:
        raise DataError(f"The experiment needs a column of its own, not {experiment!r}.")
    sheet = read_table(table, [*naming.required, experiment], naming.optional)
    naming = naming.completed(sheet)
    if sheet.frame.empty:
        raise DataError("The table has no rows.")
    with sheet.naming_rows():
        experiments, labels = label_texts(sheet[experiment]), label_texts(sheet[arm])
        if takes_any_arms:
            frame = sheet.frame.copy(deep=False)
            frame.isetitem(sheet.position(arm), [problem.arms.labels[0]] * len(frame))
        else:
            frame, labels = sheet.frame, _known(sheet[arm], problem)
        batch = read_batch(replace(sheet, frame=frame), problem, naming)
        if check_sums:
            refuse_sums(sheet, arm, batch.totals, "check_sums=False", not takes_any_arms)
        columns = checked(problem, batch.given, batch.names)
    rows, source = rows_of(columns), np.flatnonzero(columns["repeats"])
    rows, source = (
        stand_ins(problem, columns, rows.weight) if "trials" in columns else (rows[source], source)
    )
    if not len(rows):
        raise DataError("The table has no rounds.")
    cell, cells = pd.MultiIndex.from_arrays([experiments[source], labels[source]]).factorize()
    arms = np.empty(len(cells), np.int64)
    arms[cell] = rows.arm
    merged = replace(rows, arm=cell).merged()
    by_cell = cells.get_level_values(0).factorize()[0]
    return Experiments(replace(merged, arm=arms[merged.arm]), merged.arm, by_cell)


def _known(cells: pd.Series, problem: Problem) -> np.ndarray:
    try:
        return problem.arms.positions(cells)
    except DataError as error:
        raise DataError(
            f"{error.problem} This model tells its arms apart, or ties them together, so it needs "
            "every arm of the past among its own.",
            error.row,
        ) from None
