"""A bandit's beliefs with xarray's labels: ArviZ's DataTree, one draw, and their course in time."""

from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np
import xarray as xr
from scipy import special

from bayesbandit import __version__
from bayesbandit.agent.learner import View
from bayesbandit.inference.look import FEW, Audience, Look, Population
from bayesbandit.inference.posterior import Posterior, best_shares, mean_best_shares
from bayesbandit.log.record import Log
from bayesbandit.model.export import OBSERVATION, named_draws, observations
from bayesbandit.model.problem import Problem, remembered
from bayesbandit.randomness import derived_seed, generator
from bayesbandit.schema.rows import Rows, timeline_of
from bayesbandit.theory.bounds import BOUNDS, agent_bounds
from bayesbandit.theory.entropy import entropy_of, prior_best

MAX_NUMBERS = 500_000_000


def build_tree(view: View, context: np.ndarray | None, draws: int, chains: int) -> xr.DataTree:
    problem, rows = view.problem, observations(view.log.weighted(rounds_only=True))
    if draws * chains * (problem.layout.size + len(problem.arms)) > MAX_NUMBERS:
        raise ValueError(f"That is over {MAX_NUMBERS:,} numbers. Ask for fewer draws or chains.")
    parameters, stats = chains_of(view.look, draws, chains)
    groups = {
        "posterior": labelled(problem, named_draws(problem.graph, parameters, context)),
        "sample_stats": labelled(problem, stats),
        "prior": _prior(problem, context, draws, chains, derived_seed(view.seed, "prior")),
        "observed_data": xr.Dataset(
            {n: _outcome(problem, rows, n) for n in problem.outcomes.names}
        ),
        "constant_data": _constants(problem, rows),
        "bandit": _facts(view, context),
    }
    if view.log.is_total.any():
        groups["totals"] = _totals(view)
    return xr.DataTree.from_dict(groups)


def chains_of(look: Look, draws: int, chains: int) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The parameters and the sampler's statistics, each with the leading axes (chain, draw)."""
    batches = [look.draws(chain, draws) for chain in range(chains)]
    stats = {name: np.stack([batch.stats[name] for batch in batches]) for name in batches[0].stats}
    parameters = np.stack([batch.parameters for batch in batches])
    return parameters, {"diverging": np.zeros((chains, draws), bool)} | stats


def _totals(view: View) -> xr.Dataset:
    """They are no observations, so ArviZ must not take them for such."""
    log, problem = view.log, view.problem
    rows = log.rows[log.is_total]
    columns = {
        "played_arm": problem.arms.storable[rows.arm],
        "rounds": rows.weight,
        **{f"{n}_mean": own for n, own in problem.outcomes.layout.named(rows.outcomes).items()},
        **({"sd": log["sd"][log.is_total]} if "sd" in log else {}),
    }
    return labelled(problem, columns | problem.contexts.named(rows.contexts), ("total",))


def labelled(
    problem: Problem, arrays: dict[str, np.ndarray], leading: tuple[str, ...] = ("chain", "draw")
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
    parameters, _ = chains_of(Look.at_prior(problem, seed), draws, chains)
    variables = named_draws(problem.graph, parameters, context)
    if context is not None:
        # An arm too rare for the estimate of P(best) may still be best in one of these draws.
        chances = prior_best(problem, context).probabilities.clip(1 / (draws * chains) / 100)
        variables["prior_entropy"] = best_shares(variables["expected_reward"]) @ -np.log(chances)
    return labelled(problem, variables)


def _constants(problem: Problem, rows: Rows) -> xr.Dataset:
    columns = {"played_arm": problem.arms.storable[rows.arm], "repeats": rows.weight.copy()}
    return labelled(problem, problem.contexts.named(rows.contexts.copy()) | columns, (OBSERVATION,))


def _outcome(problem: Problem, rows: Rows, name: str) -> xr.DataArray:
    """As ``to_pymc`` observes it: one that some rows lack has a dim of its own."""
    values = problem.outcomes.layout.named(rows.outcomes)[name]
    seen = np.flatnonzero(~np.isnan(values).all(axis=tuple(range(1, values.ndim))))
    dim, values = OBSERVATION if len(seen) == len(rows) else f"{name}_{OBSERVATION}", values[seen]
    values = values if np.isnan(values).any() else values.astype(problem.outcomes[name].dtype)
    return labelled(problem, {name: values}, (dim,))[name].assign_coords({dim: seen})


def _facts(view: View, context: np.ndarray | None) -> xr.Dataset:
    agent, rounds = view.agent, int(view.log.pulls().sum())
    facts = xr.Dataset(
        {"pulls": ("arm", view.log.pulls()), "retired": ("arm", ~view.active)},
        {"arm": agent.problem.arms.storable},
        {
            "policy": repr(agent.rule),
            "discount": agent.discount,
            "inference": agent.engine.inference,
        },
    )
    if context is None:
        return facts
    prior = prior_best(agent.problem, context)
    probabilities, error = view.look.prob_best(context, view.allowed())
    bounds = agent_bounds(agent, agent.problem, np.array([max(rounds, 1)]))
    return facts.assign_coords(bound=list(BOUNDS)).assign(
        regret_bound=("bound", bounds[:, 0] * bool(rounds), {"horizon": rounds}),
        prior_entropy=((), prior.entropy, {"units": "nats", "standard_error": prior.error}),
        entropy=((), entropy_of(probabilities), {"units": "nats"}),
        prob_best=("arm", probabilities, {"standard_error": error}),
    )


def draw_from(posterior: Posterior, context: np.ndarray) -> xr.Dataset:
    draws = named_draws(posterior.problem.graph, posterior.draw_parameters(1), context)
    blank = _blank(posterior.problem, *((name, own.shape[2:]) for name, own in draws.items()))
    return blank.copy(data=dict(zip(blank, (own[0, 0] for own in draws.values()), strict=True)))


@remembered
def _blank(problem: Problem, *shapes: tuple[str, tuple[int, ...]]) -> xr.Dataset:
    """Building a Dataset's indexes costs many times what filling a copy of one does."""
    blank = labelled(problem, {name: np.empty(shape) for name, shape in shapes}, ())
    return blank.drop_attrs().assign_coords(arm=problem.arms.index)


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


def values_after(view: View, context: Audience, ends: Iterable[int]) -> Iterator[np.ndarray]:
    """Draws of the arms' values under each of ``beliefs_after``."""
    for posterior, _ in beliefs_after(view, ends):
        yield Population.of(context).values(view.problem, posterior.draw_parameters(FEW)[0])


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
    ends = (
        np.append(0, period_ends(log, points))
        if np.any(rows.weight > 1) or log.clock.kind
        else np.unique(np.linspace(0, len(rows), points + 1).round().astype(int))
    )
    pulls = np.array([np.bincount(rows.arm[:n], rows.weight[:n], len(problem.arms)) for n in ends])
    coords = {"t": pulls.sum(axis=1).astype(np.int64), "arm": problem.arms.index}
    trajectory = xr.Dataset({"pulls": (("t", "arm"), pulls.astype(np.int64))}, coords)
    if context is None:
        return trajectory

    first = (
        prior_best(problem, context).probabilities
        if view.active.all()
        else Look.at_prior(problem).prob_best(context, view.active)[0]
    )
    # An arm that was added later is no contender until it has begun, unless none has.
    has_begun = view.active & ((pulls > 0) | (pulls[-1] == 0) | np.all(rows.weight <= 1))
    chances = [first] + [
        mean_best_shares(values[None], among if among.any() else view.active)[0]
        for among, values in zip(has_begun[1:], values_after(view, context, ends[1:]), strict=True)
    ]
    return trajectory.assign(
        prob_best=(("t", "arm"), chances), entropy=("t", special.entr(chances).sum(axis=1))
    )
