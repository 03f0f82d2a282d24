"""A bandit's beliefs with xarray's labels: ArviZ's DataTree, one draw, and their course in time."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from weakref import WeakKeyDictionary

import numpy as np
import xarray as xr
from scipy import special

from bayesbandit import __version__
from bayesbandit.agent.learner import View
from bayesbandit.inference.look import Audience, Look, Population
from bayesbandit.inference.posterior import Posterior, best_shares, mean_best_shares
from bayesbandit.log.record import Log
from bayesbandit.model.export import OBSERVATION, named_draws, observations
from bayesbandit.model.problem import Problem
from bayesbandit.randomness import derived_seed, generator
from bayesbandit.schema.rows import Rows, timeline_of
from bayesbandit.theory.bounds import BOUNDS, agent_bounds
from bayesbandit.theory.entropy import entropy_of, prior_best

MAX_NUMBERS = 500_000_000
_SAMPLE_DIMS = ("chain", "draw")
_REPLAY_DRAWS = 4000


def build_tree(view: View, context: np.ndarray | None, draws: int, chains: int) -> xr.DataTree:
    problem = view.problem
    if draws * chains * (problem.layout.size + len(problem.arms)) > MAX_NUMBERS:
        raise ValueError(f"That is over {MAX_NUMBERS:,} numbers. Ask for fewer draws or chains.")
    batches = [view.look.draws(chain, draws) for chain in range(chains)]
    parameters = np.stack([batch.parameters for batch in batches])
    stats = {name: np.stack([batch.stats[name] for batch in batches]) for name in batches[0].stats}
    groups = {
        "posterior": labelled(problem, named_draws(problem.graph, parameters, context)),
        "sample_stats": labelled(problem, {"diverging": np.zeros((chains, draws), bool)} | stats),
        "prior": _prior(problem, context, draws, chains, derived_seed(view.seed, "prior")),
        **_data(problem, observations(view.log.weighted(rounds_only=True))),
        "bandit": _facts(view, context),
    }
    if view.log.is_total.any():
        groups["totals"] = _totals(view)
    return xr.DataTree.from_dict(groups)


def _totals(view: View) -> xr.Dataset:
    """They are no observations, so ArviZ must not take them for such."""
    log, problem = view.log, view.problem
    rows = log.rows[log.is_total]
    means = {f"{n}_mean": own for n, own in problem.outcomes.layout.named(rows.outcomes).items()}
    columns = {"played_arm": problem.arms.storable[rows.arm], "rounds": rows.weight, **means}
    columns |= {"sd": log["sd"][log.is_total]} if "sd" in log else {}
    return labelled(problem, columns | problem.contexts.named(rows.contexts), ("total",))


def labelled(
    problem: Problem, arrays: dict[str, np.ndarray], leading: tuple[str, ...] = _SAMPLE_DIMS
) -> xr.Dataset:
    source, variables = problem.graph.source, {}
    for name, array in arrays.items():
        named = ("arm",) if name == "expected_reward" else source.named_vars_to_dims.get(name, ())
        named = named[1:] if name in problem.outcomes.names else named
        own = [*named, *[None] * array.ndim][: array.ndim - len(leading)]
        dims = [dim or f"{name}_dim_{i}" for i, dim in enumerate(own)]
        variables[problem.origin.renamed.get(name, name)] = [*leading, *dims], array
    attrs = {"inference_library": "bayesbandit", "inference_library_version": __version__}
    dataset = xr.Dataset(variables, attrs=attrs)
    labels = {dim: source.coords.get(dim) or range(size) for dim, size in dataset.sizes.items()}
    return dataset.assign_coords(
        {dim: problem.arms.storable if dim == "arm" else list(v) for dim, v in labels.items()}
    )


def _prior(
    problem: Problem, context: np.ndarray | None, draws: int, chains: int, seed: int
) -> xr.Dataset:
    look = Look.at_prior(problem, seed)
    parameters = np.stack([look.draws(chain, draws).parameters for chain in range(chains)])
    variables = named_draws(problem.graph, parameters, context)
    if context is not None:
        # An arm too rare for the estimate of P(best) may still be best in one of these draws.
        chances = prior_best(problem, context).probabilities.clip(1 / (draws * chains) / 100)
        variables["prior_entropy"] = best_shares(variables["expected_reward"]) @ -np.log(chances)
    return labelled(problem, variables)


def _data(problem: Problem, rows: Rows) -> dict[str, xr.Dataset]:
    index = {OBSERVATION: np.arange(len(rows))}
    constant = labelled(problem, problem.contexts.named(rows.contexts.copy()), (OBSERVATION,))
    constant["played_arm"] = OBSERVATION, problem.arms.storable[rows.arm]
    constant["repeats"] = OBSERVATION, rows.weight.copy()
    observed = xr.Dataset({name: _outcome(problem, rows, name) for name in problem.outcomes.names})
    return {"observed_data": observed, "constant_data": constant.assign_coords(index)}


def _outcome(problem: Problem, rows: Rows, name: str) -> xr.DataArray:
    """As ``to_pymc`` observes it: one that some rows lack has a dim of its own."""
    values = problem.outcomes.layout.named(rows.outcomes)[name]
    seen = np.flatnonzero(~np.isnan(values).all(axis=tuple(range(1, values.ndim))))
    dim, values = OBSERVATION if len(seen) == len(rows) else f"{name}_{OBSERVATION}", values[seen]
    if not np.isnan(values).any():
        values = values.astype(problem.outcomes[name].dtype)
    return labelled(problem, {name: values}, (dim,))[name].assign_coords({dim: seen})


def _facts(view: View, context: np.ndarray | None) -> xr.Dataset:
    agent, pulls = view.agent, view.log.pulls()
    attrs: dict[str, object] = {"policy": repr(agent.rule), "discount": agent.discount}
    attrs["inference"] = agent.engine.inference
    facts = xr.Dataset({"pulls": ("arm", pulls)}, {"arm": agent.problem.arms.storable}, attrs)
    facts["retired"] = "arm", ~view.active
    if context is None:
        return facts
    prior = prior_best(agent.problem, context)
    probabilities, error = view.look.prob_best(context, view.allowed())
    rounds = int(pulls.sum())
    bounds = agent_bounds(agent, agent.problem, np.array([max(rounds, 1)]))
    return facts.assign_coords(bound=list(BOUNDS)).assign(
        regret_bound=("bound", bounds[:, 0] * bool(rounds), {"horizon": rounds}),
        prior_entropy=((), prior.entropy, {"units": "nats", "standard_error": prior.error}),
        entropy=((), entropy_of(probabilities), {"units": "nats"}),
        prob_best=("arm", probabilities, {"standard_error": error}),
    )


# Building a Dataset's indexes costs many times what filling a copy of one does.
_templates: WeakKeyDictionary[Problem, dict[tuple[str, ...], xr.Dataset]] = WeakKeyDictionary()


def draw_from(posterior: Posterior, context: np.ndarray) -> xr.Dataset:
    problem = posterior.problem
    draws = named_draws(problem.graph, posterior.draw_parameters(1), context)
    arrays = {name: values[0, 0] for name, values in draws.items()}
    templates = _templates.setdefault(problem, {})
    if (names := tuple(arrays)) not in templates:
        own = labelled(problem, arrays, ()).drop_attrs()
        templates[names] = own.assign_coords(arm=problem.arms.index)
    template = templates[names]
    return template.copy(data=dict(zip(template.data_vars, arrays.values(), strict=True)))


def beliefs_after(view: View, ends: Iterable[int]) -> Iterator[tuple[Posterior, Rows]]:
    """The posterior after each number of rows, in order of period, and the rows that led there.

    It stands in the period of the last of those rows, and is changed by the next.
    """
    log, engine, period = view.log, view.agent.engine, 0
    posterior, order = Posterior.prior(engine, 1, generator(view.seed, "replay")), log.in_order()
    for start, end in pairwise([0, *ends]):
        columns, before = log.take(order[start:end]), period
        period = int(columns["period"][-1])
        if view.problem.moves:
            posterior.follow(timeline := timeline_of(*log.dated(columns), before, period))
            yield posterior, timeline[-1][0]
        else:
            rows = log.weigh(columns, period)
            posterior.observe(rows[None], log.discount ** (period - before))
            yield posterior, rows


def period_ends(log: Log, most: int) -> np.ndarray:
    """The number of rows up to the end of each period, or of so many evenly spread ones."""
    ends = np.unique(log["period"], return_counts=True)[1].cumsum()
    return ends[np.unique(np.linspace(len(ends) - 1, 0, min(most, len(ends))).round().astype(int))]


def replay(view: View, context: Audience | None, points: int) -> xr.Dataset:
    """Pulls at up to ``points`` times, with P(best) and its entropy unless a context is lacking.

    Rounds that were given as counts have no order within their period.
    """
    problem, log = view.problem, view.log
    rows = log.rows[log.in_order()]
    ends = np.unique(np.linspace(0, len(rows), points + 1).round().astype(int))
    if np.any(rows.weight > 1) or log.clock.kind:
        ends = np.append(0, period_ends(log, points))
    pulls = np.array([np.bincount(rows.arm[:n], rows.weight[:n], len(problem.arms)) for n in ends])
    coords = {"t": pulls.sum(axis=1).astype(np.int64), "arm": problem.arms.index}
    trajectory = xr.Dataset({"pulls": (("t", "arm"), pulls.astype(np.int64))}, coords)
    if context is None:
        return trajectory

    if (allowed := view.allowed()) is None:
        chances = [prior_best(problem, context).probabilities]
    else:
        chances = [Look.at_prior(problem).prob_best(context, allowed)[0]]
    # An arm that was added later is no contender until it has begun, unless none has.
    begins = np.where(pulls[-1] > 0, (pulls > 0).argmax(axis=0), 0) * (
        rows.weight.max(initial=0) > 1
    )
    for point, (posterior, _) in enumerate(beliefs_after(view, ends[1:]), start=1):
        among = view.active & (begins <= point)
        draws = posterior.draw_parameters(_REPLAY_DRAWS)[0]
        values = Population.of(context).values(problem, draws)[None]
        chances.append(mean_best_shares(values, among if among.any() else allowed)[0])
    return trajectory.assign(
        prob_best=(("t", "arm"), chances), entropy=("t", special.entr(chances).sum(axis=1))
    )
