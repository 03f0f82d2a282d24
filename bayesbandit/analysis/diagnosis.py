"""Whether the posterior can be trusted: the model, and the sampler that fitted it."""

from dataclasses import dataclass
from functools import cached_property
from math import log, sqrt

import numpy as np
import xarray as xr
from scipy import stats

from bayesbandit.agent.learner import View
from bayesbandit.analysis.datasets import chains_of
from bayesbandit.analysis.doubts import Doubts
from bayesbandit.analysis.fit_checks import check_fit
from bayesbandit.analysis.standing import Finding, Standing
from bayesbandit.analysis.wording import titled_facts
from bayesbandit.inference.engine import N_CHAINS
from bayesbandit.inference.look import Population
from bayesbandit.inference.posterior import Posterior
from bayesbandit.model.export import named_draws
from bayesbandit.model.redrawing import better_redrawn
from bayesbandit.randomness import generator
from bayesbandit.theory.entropy import entropy_of, prior_best

_DRAWS, _MORE_DRAWS = 1000, 4000
_LARGEST_R_HAT = 1.01
_LEAST_ESS = 400
_FALSE_ALARM = 1e-4
# Exact draws are independent, so ArviZ need look at no more of their elements than this.
_EXACT_ELEMENTS = 100
# A sampler's live posterior is worth at least this many independent draws.
_SAMPLED_DRAWS = 100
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
        error = f" ± {self.log_evidence_error:.2f}" if self.log_evidence_error else ""
        facts = {
            "Inference": self.inference,
            "R-hat": f"{self.r_hat:.3f} (should be at most {_LARGEST_R_HAT})",
            "ESS": f"{self.ess_bulk:,.0f} bulk, {self.ess_tail:,.0f} tail "
            f"(should be at least {_LEAST_ESS})",
            "Divergences": f"{self.divergences}",
            "Live vs fresh fit": self.live_distance is not None
            and f"distance {self.live_distance:.3f} (should be at most {self.live_limit:.3f})",
            "Log evidence": not np.isnan(self.log_evidence) and f"{self.log_evidence:,.2f}{error}",
            "H(P₀)": self.entropy is not None
            and f"{self.prior_entropy:.3f} nats; now {self.entropy:.3f}",
            "Remarks": " ".join(self.remarks),
        }
        return {name: text for name, text in facts.items() if text}

    def __repr__(self) -> str:
        facts = [f"  {name:<19}{text}" for name, text in self.facts.items()]
        return "\n".join([*(self.problems or [self.verdict]), *facts])

    def _repr_html_(self) -> str:
        return titled_facts(
            self.verdict, {name: [text] for name, text in self.facts.items()}, self.ok
        )


class Checks:
    """Of the model and of the decision. Each is worked out when it is first needed."""

    def __init__(self, standing: Standing) -> None:
        self.standing, self.doubts = standing, Doubts(standing)

    @cached_property
    @np.errstate(all="ignore")
    def _misfits(self) -> list[Finding]:
        return [*check_fit(self.standing)]

    def findings(self, tolerance: float | None = None) -> tuple[list[str], list[str]]:
        """Those that could change the decision, and those that could not."""
        found = [*self.doubts.findings(tolerance).values(), *self._misfits]
        return [f.text for f in found if f.matters], [f.text for f in found if not f.matters]


def diagnosed(checks: Checks, tolerance: float | None = None) -> Diagnosis:
    # First, since the draws that find the leader also serve P(best).
    findings = checks.findings(tolerance)
    view, context = checks.standing.view, checks.standing.context
    # Chains that only mix slowly pass with more draws, and those that are stuck do not.
    for n in _DRAWS, _MORE_DRAWS:
        parameters, sample_stats = chains_of(view.look, n, N_CHAINS)
        one = None if isinstance(context, Population) else context
        draws = named_draws(view.problem.graph, parameters, one)
        r_hat, bulk, tail = _convergence(draws, view.look.is_independent)
        if r_hat <= _LARGEST_R_HAT and min(bulk, tail) >= _LEAST_ESS:
            break
    engine, refit = view.agent.engine, view.refit
    worth = _DRAWS if view.look.is_independent else _SAMPLED_DRAWS
    return Diagnosis(
        engine.inference,
        r_hat,
        bulk,
        tail,
        int(sample_stats["diverging"].sum()),
        None if view.live is None else _live_distance(checks.standing, view.live),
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
    absorbed, logged = np.array([absorbed, logged])[:, np.isfinite(absorbed + logged)]
    if len(logged) < 2:
        return 0.0
    rounding = 1e-4 + 1e-9 * np.abs(logged).max()
    return float(np.ptp(absorbed - logged) / (np.ptp(logged) + rounding))


@np.errstate(all="ignore")
def _convergence(named: dict[str, np.ndarray], is_independent: bool) -> tuple[float, float, float]:
    import arviz as az  # It takes a second to import, which choosing should not wait for.

    draws = np.dstack([own.reshape(*own.shape[:2], -1) for own in named.values()]).astype(float)
    n_draws, varying = float(draws[..., 0].size), draws[..., _varies(np.concatenate(draws))]
    step = 1 + varying.shape[2] // _EXACT_ELEMENTS * is_independent
    data = xr.DataArray(varying[..., ::step], dims=("chain", "draw", "element"))
    bulk, tail = (np.nanmin([n_draws, *az.ess(data, method=m).values]) for m in ("bulk", "tail"))
    return float(np.nanmax([1.0, *az.rhat(data).values])), float(bulk), float(tail)


def _varies(draws: np.ndarray) -> np.ndarray:
    """A column that is constant, or varies only by rounding, has nothing to converge to."""
    return ~np.isclose(draws, draws[0], rtol=1e-13, atol=0).all(axis=0)


def _live_distance(standing: Standing, posterior: Posterior) -> float:
    view, fresh = standing.view, standing.view.refit.parameters
    live = posterior.fork(generator(view.seed, "live")).draw_parameters(2 * _DRAWS)[0]
    # A filter is approximate, and is held only to what choices read.
    if view.agent.engine.moves and standing.context is not None:
        values = (standing.population.values(view.problem, own) for own in (live, fresh))
        live, fresh = (np.hstack([own, own - own[:, :1]]) for own in values)
    distances = stats.ks_2samp(live, fresh, method="asymp").statistic
    return float(distances[_varies(fresh)].max(initial=0))
