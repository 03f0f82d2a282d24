"""A bandit's posterior as the DataTree that ArviZ reads."""

import numpy as np
import xarray as xr

from bayesbandit import __version__
from bayesbandit.agent import Agent
from bayesbandit.inference.estimate import Estimate, best_shares
from bayesbandit.log.record import History
from bayesbandit.problem.export.observed import OBSERVATION, observations
from bayesbandit.problem.export.variables import named_draws
from bayesbandit.problem.reading.model_graph import BanditModel
from bayesbandit.problem.rows import ARM, CONTEXT, COUNT, REWARD
from bayesbandit.randomness import derived_seed, generator
from bayesbandit.theory.bounds import BOUNDS, agent_bounds
from bayesbandit.theory.entropy import entropy_of, prior_best

MAX_NUMBERS = 500_000_000
_SAMPLE_DIMS = ("chain", "draw")


def build_tree(
    agent: Agent,
    estimate: Estimate,
    history: History,
    context: np.ndarray | None,
    draws: int,
    chains: int,
) -> xr.DataTree:
    model = agent.model
    if draws * chains * (model.layout.size + len(model.arms)) > MAX_NUMBERS:
        raise ValueError(f"That is over {MAX_NUMBERS:,} numbers. Ask for fewer draws or chains.")
    batches = [estimate.draws(chain, draws) for chain in range(chains)]
    parameters = np.stack([batch.parameters for batch in batches])
    stats = {name: np.stack([batch.stats[name] for batch in batches]) for name in batches[0].stats}
    groups = {
        "posterior": _labelled(model, named_draws(model, parameters, context)),
        "sample_stats": _labelled(
            model, stats or {"diverging": np.zeros((chains, draws), dtype=bool)}
        ),
        "prior": _prior(model, context, draws, chains, derived_seed(estimate.seed, "prior")),
        **_data(model, observations(history.weighted())),
        "bandit": _facts(agent, estimate, history, context),
    }
    return xr.DataTree.from_dict(groups)


def _labelled(
    model: BanditModel, arrays: dict[str, np.ndarray], leading: tuple[str, ...] = _SAMPLE_DIMS
) -> xr.Dataset:
    source, variables = model.source, {}
    for name, array in arrays.items():
        named = ("arm",) if name == "expected_reward" else source.named_vars_to_dims.get(name, ())
        own = [*named, *[None] * array.ndim][: array.ndim - len(leading)]
        variables[name] = (
            [*leading, *(dim or f"{name}_dim_{i}" for i, dim in enumerate(own))],
            array,
        )
    dataset = xr.Dataset(
        variables,
        attrs={"inference_library": "bayesbandit", "inference_library_version": __version__},
    )
    labels = {dim: source.coords.get(dim) or range(size) for dim, size in dataset.sizes.items()}
    return dataset.assign_coords(
        {dim: model.arms.storable if dim == "arm" else list(v) for dim, v in labels.items()}
    )


def _prior(
    model: BanditModel, context: np.ndarray | None, draws: int, chains: int, seed: int
) -> xr.Dataset:
    estimate, rng = Estimate.of_prior(model, seed), generator(seed, "thinning")
    if context is None:
        parameters = np.stack([estimate.draws(chain, draws).parameters for chain in range(chains)])
        return _labelled(model, named_draws(model, parameters, None))

    probabilities = prior_best(model, context).probabilities
    chosen = [
        _stratified(estimate, chain, context, probabilities, draws, rng) for chain in range(chains)
    ]
    parameters, best = map(np.stack, zip(*chosen, strict=True))
    surprise = -np.log(np.maximum(probabilities[best], 1e-9))
    # For equal arms this is constant, and ArviZ warns on a constant. Noise this small prints as 0.
    surprise += rng.uniform(0, 1e-13, surprise.shape)
    return _labelled(model, named_draws(model, parameters, context) | {"prior_entropy": surprise})


def _stratified(
    estimate: Estimate,
    chain: int,
    context: np.ndarray,
    probabilities: np.ndarray,
    draws: int,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Prior draws among which each arm is best as often as it should be, and those arms.

    The mean of ``prior_entropy`` is then H(P₀) to the digits that ArviZ shows, not just near it.
    """
    pool = estimate.draws(chain, 3 * draws).parameters
    shares = best_shares(estimate.model.values(pool[None], context)[0])
    best = (shares * (1 + rng.random(shares.shape))).argmax(axis=1)
    order = np.argsort(best, kind="stable")
    ends = (probabilities[best] / np.bincount(best)[best])[order].cumsum()
    kept = rng.permutation(
        order[ends[:-1].searchsorted((np.arange(draws) + rng.random()) / draws * ends[-1])]
    )
    return pool[kept], best[kept]


def _data(model: BanditModel, rows: np.ndarray) -> dict[str, xr.Dataset]:
    index = {OBSERVATION: np.arange(len(rows))}
    observed = xr.Dataset(
        {"reward": (OBSERVATION, rows[:, REWARD].astype(model.reward.dtype))}, index
    )
    constant = _labelled(
        model, model.contexts.layout.named(rows[:, CONTEXT].copy()), (OBSERVATION,)
    )
    constant["played_arm"] = OBSERVATION, model.arms.storable[rows[:, ARM].astype(np.intp)]
    constant["repeats"] = OBSERVATION, rows[:, COUNT].copy()
    return {"observed_data": observed, "constant_data": constant.assign_coords(index)}


def _facts(
    agent: Agent, estimate: Estimate, history: History, context: np.ndarray | None
) -> xr.Dataset:
    attrs = {"policy": repr(agent.rule), "inference": agent.path.name, "discount": agent.discount}
    facts = xr.Dataset(
        {"pulls": ("arm", history.pulls())}, {"arm": agent.model.arms.storable}, attrs
    )
    if context is None:
        return facts
    prior, (probabilities, error) = prior_best(agent.model, context), estimate.prob_best(context)
    rounds = int(history.rows[:, COUNT].sum())
    bounds = agent_bounds(agent, agent.model, np.array([max(rounds, 1)]))
    return facts.assign_coords(bound=list(BOUNDS)).assign(
        regret_bound=("bound", bounds[:, 0] * bool(rounds), {"horizon": rounds}),
        prior_entropy=((), prior.entropy, {"units": "nats", "standard_error": prior.error}),
        entropy=((), entropy_of(probabilities), {"units": "nats"}),
        prob_best=("arm", probabilities, {"standard_error": error}),
    )
