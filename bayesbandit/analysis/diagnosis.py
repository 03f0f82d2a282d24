"""Whether the posterior can be trusted: the model, and the sampler that fitted it."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import log, sqrt

import numpy as np
import xarray as xr

from bayesbandit.agent.learner import View
from bayesbandit.analysis.datasets import beliefs_after, build_tree
from bayesbandit.analysis.doubts import Doubts
from bayesbandit.analysis.fit_checks import check_fit
from bayesbandit.analysis.standing import Finding, Standing
from bayesbandit.analysis.wording import titled_facts
from bayesbandit.inference.look import FEW, Population
from bayesbandit.log.record import Log
from bayesbandit.model.redrawing import better_redrawn
from bayesbandit.randomness import generator
from bayesbandit.schema.rows import taken
from bayesbandit.theory.entropy import entropy_of, prior_best

_DRAWS, _MORE_DRAWS, _CHAINS = 1000, 4000, 4
_LARGEST_R_HAT = 1.01
_LEAST_ESS = 400
_FALSE_ALARM = 1e-4
# Exact draws are independent, so ArviZ need look at no more of their elements than this.
_EXACT_ELEMENTS = 100
# The live posterior is worth at least this many independent draws.
_EXACT_DRAWS, _SAMPLED_DRAWS = 1000, 100
# Rounding stays far below this share of a log likelihood's changes.
_LARGEST_MISMATCH = 0.01


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """A report on a posterior. Print it, or read its fields.

    Attributes
    ----------
    model_problems : list of str
        The doubts that the decision does not survive, and the misfits that could change
        it. ``problems`` has these and ``sampler_problems``.
    remarks : list of str
        Doubts and misfits that would not change the decision, and checks that could not run.
    r_hat, ess_bulk, ess_tail : float
        ArviZ's diagnostics, at their worst over the variables.
    divergences : int
        Draws at which the posterior is too sharp even for the shortest Hamiltonian steps.
    live_distance : float or None
        The largest Kolmogorov-Smirnov distance, over the parameters, between the posterior that
        choices are drawn from and a fresh fit. Chance stays below ``live_limit``.
    likelihood_mismatch : float
        How far the likelihood in the posterior is from that of the history, as a share of the
        latter. It is 0 under Bayes' rule, and 1 if every reward has counted twice.
    log_evidence : float
        The log marginal likelihood of the history, with standard error ``log_evidence_error``.
        It is NaN where totals do not tell it.
    prior_entropy, entropy : float or None
        H(P₀) and what is left of it. A contextual model needs rows or a context for these.
    better_redrawn : list of str
        Discrete variables that the rewards behave as if each round drew anew.
    """

    inference: str
    r_hat: float
    ess_bulk: float
    ess_tail: float
    divergences: int
    live_distance: float | None
    live_limit: float
    likelihood_mismatch: float
    log_evidence: float
    log_evidence_error: float
    prior_entropy: float | None
    entropy: float | None
    better_redrawn: list[str]
    model_problems: list[str]
    remarks: list[str]

    @property
    def problems(self) -> list[str]:
        # A variable that is drawn once explains every other symptom.
        return [
            f"{name!r} is drawn once, not each round, but the rewards vary as if it were drawn "
            "anew. Fold it into the reward's distribution with pm.Mixture or a hurdle."
            for name in self.better_redrawn
        ] or self.sampler_problems + self.model_problems

    @property
    def sampler_problems(self) -> list[str]:
        found = {
            "Independent chains disagree (R-hat).": self.r_hat > _LARGEST_R_HAT,
            "The effective sample size is low.": min(self.ess_bulk, self.ess_tail) < _LEAST_ESS,
            "Some draws diverge. Reparametrise the model.": self.divergences > 0,
            "The live posterior differs from a fresh fit. Rebuild it with with_model.": (
                (self.live_distance or 0.0) > self.live_limit
            ),
            "The posterior does not follow from the history. Rebuild it with with_model.": (
                self.likelihood_mismatch > _LARGEST_MISMATCH
            ),
        }
        return [problem for problem, is_found in found.items() if is_found]

    @property
    def ok(self) -> bool:
        return not self.problems

    @property
    def verdict(self) -> str:
        return " ".join(self.problems) or "No problems found."

    @property
    def facts(self) -> dict[str, str]:
        facts = {
            "Inference": self.inference,
            "R-hat": f"{self.r_hat:.3f} (should be at most {_LARGEST_R_HAT})",
            "ESS": f"{self.ess_bulk:,.0f} bulk, {self.ess_tail:,.0f} tail "
            f"(should be at least {_LEAST_ESS})",
            "Divergences": f"{self.divergences}",
        }
        if self.live_distance is not None:
            facts["Live vs fresh fit"] = (
                f"distance {self.live_distance:.3f} (should be at most {self.live_limit:.3f})"
            )
        error = f" ± {self.log_evidence_error:.2f}" if self.log_evidence_error else ""
        if not np.isnan(self.log_evidence):
            facts["Log evidence"] = f"{self.log_evidence:,.2f}{error}"
        if self.entropy is not None:
            facts["H(P₀)"] = f"{self.prior_entropy:.3f} nats; now {self.entropy:.3f}"
        return facts | ({"Remarks": " ".join(self.remarks)} if self.remarks else {})

    def __repr__(self) -> str:
        facts = [f"  {name:<19}{text}" for name, text in self.facts.items()]
        return "\n".join([*(self.problems or [self.verdict]), *facts])

    def _repr_html_(self) -> str:
        return titled_facts(
            self.verdict, {name: [text] for name, text in self.facts.items()}, self.ok
        )


@dataclass(frozen=True)
class Checks:
    """Of the model and of the decision. Each is worked out when it is first needed."""

    standing: Standing

    @cached_property
    def doubts(self) -> Doubts:
        return Doubts(self.standing)

    @cached_property
    def _misfits(self) -> list[Finding]:
        standing, view = self.standing, self.standing.view
        if view.problem.moves and len(periods := view.log["period"]):
            # Only the latest rows can be set beside parameters that move.
            history, [(posterior, _)] = view.log.history(), beliefs_after(view, [len(periods)])
            given = taken(history.given, periods == periods.max())
            view = replace(view, log=Log.of(history._replace(given=given), view.problem, 1.0))
            standing = Standing(view, standing.context, posterior.draw_parameters(FEW)[0])
        with np.errstate(all="ignore"):
            return [*check_fit(standing)]

    def findings(self, tolerance: float | None = None) -> tuple[list[str], list[str]]:
        """Those that could change the decision, and those that could not."""
        found = [*self.doubts.findings(tolerance).values(), *self._misfits]
        return [f.text for f in found if f.matters], [f.text for f in found if not f.matters]


def diagnosed(checks: Checks, tolerance: float | None = None) -> Diagnosis:
    # First, since the draws that find the leader also serve P(best).
    findings, view, context = (
        checks.findings(tolerance),
        checks.standing.view,
        checks.standing.context,
    )
    # Chains that only mix slowly pass with more draws, and those that are stuck do not.
    for n in _DRAWS, _MORE_DRAWS:
        tree = build_tree(view, None if isinstance(context, Population) else context, n, _CHAINS)
        r_hat, *ess = _convergence(tree["posterior"].to_dataset(), view.look.is_independent)
        if r_hat <= _LARGEST_R_HAT and min(ess) >= _LEAST_ESS:
            break
    engine, refit = view.agent.engine, view.refit
    distance = None
    if view.live is not None:
        live = view.live.fork(generator(view.seed, "live")).draw_parameters(2 * _DRAWS)[0]
        sides = [live, refit.parameters]
        # A filter is approximate, and is held only to what choices read.
        if engine.moves and context is not None:
            values = (checks.standing.population.values(view.problem, own) for own in sides)
            sides = [np.hstack([own, own - own[:, :1]]) for own in values]
        distance = _distance(*sides)
    worth = _EXACT_DRAWS if view.look.is_independent else _SAMPLED_DRAWS
    return Diagnosis(
        engine.inference,
        r_hat,
        ess[0],
        ess[1],
        int(tree["sample_stats"]["diverging"].sum()),
        distance,
        sqrt(log(2 * view.problem.layout.size / _FALSE_ALARM) / (2 * worth)),
        _likelihood_mismatch(view),
        refit.log_evidence if view.log.tells_evidence else np.nan,
        refit.log_evidence_error,
        None if context is None else prior_best(view.problem, context).entropy,
        None if context is None else entropy_of(view.look.prob_best(context, view.allowed())[0]),
        [] if engine.moves else better_redrawn(view.problem, refit.parameters[0], view.rows),
        *findings,
    )


@np.errstate(all="ignore")
def _likelihood_mismatch(view: View) -> float:
    """A refit shares the engine's faults. The model's own density, on the log, does not."""
    engine = view.agent.engine
    if engine.moves or (found := engine.absorbed_likelihood(view.posterior.state)) is None:
        return 0.0
    points, absorbed = found
    logged = view.problem.likelihood.pointwise(points, view.rows) @ view.rows.weight
    is_finite = np.isfinite(absorbed + logged)
    if is_finite.sum() < 2:
        return 0.0
    absorbed, logged = absorbed[is_finite], logged[is_finite]
    rounding = 1e-4 + 1e-9 * np.abs(logged).max()
    return float(np.ptp(absorbed - logged) / (np.ptp(logged) + rounding))


def _convergence(posterior: xr.Dataset, is_independent: bool) -> tuple[float, float, float]:
    import arviz as az  # It takes a second to import, which choosing should not wait for.

    draws = np.concatenate(
        [v.values.reshape(*v.shape[:2], -1) for v in posterior.values()], axis=2, dtype=float
    )
    varying = draws[..., _varies(np.concatenate(draws))]
    if is_independent:
        varying = varying[..., :: 1 + varying.shape[2] // _EXACT_ELEMENTS]
    n_draws = float(draws.shape[0] * draws.shape[1])
    if not varying.size:
        return 1.0, n_draws, n_draws
    data = xr.DataArray(varying, dims=("chain", "draw", "element"))
    with np.errstate(all="ignore"):
        bulk, tail = (
            np.nanmin([n_draws, *az.ess(data, method=m).values]) for m in ("bulk", "tail")
        )
        return float(np.nanmax([1.0, *az.rhat(data).values])), float(bulk), float(tail)


def _varies(draws: np.ndarray) -> np.ndarray:
    """A column that is constant, or varies only by rounding, has nothing to converge to."""
    return ~np.isclose(draws, draws[0], rtol=1e-13, atol=0).all(axis=0)


def _distance(live: np.ndarray, fresh: np.ndarray) -> float:
    varies = _varies(fresh)
    pairs = zip(np.sort(live.T[varies]), np.sort(fresh.T[varies]), strict=True)
    return max((_kolmogorov_smirnov(*pair) for pair in pairs), default=0.0)


def _kolmogorov_smirnov(first: np.ndarray, second: np.ndarray) -> float:
    """Of sorted samples. SciPy's test spends ten times as long on a p-value that is not needed."""
    points = np.concatenate([first, second])
    one, other = (sample.searchsorted(points, "right") / len(sample) for sample in (first, second))
    return float(np.abs(one - other).max())
