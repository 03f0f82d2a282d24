"""Everything that a report says, whether it is printed, sent as JSON or shown as a page."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from bayesbandit.analysis.diagnosis import Diagnosis
from bayesbandit.bandit import Bandit
from bayesbandit.problem.contexts import Context
from bayesbandit.studies import summarize
from bayesbandit.theory import regret_bounds

_CLEAR_LEAD = 0.95


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


@dataclass(frozen=True)
class Findings:
    """``regret`` is there for a simulated run, and ``study`` if there were several."""

    bandit: Bandit
    context: Context | None
    seed: int
    arms: pd.DataFrame
    diagnosis: Diagnosis
    bounds: pd.DataFrame
    regret: float | None
    study: xr.Dataset | None
    note: str
    is_in_order: bool
    """Whether the history's rows are in order of time, as totals are not."""

    @classmethod
    def of(
        cls,
        bandit: Bandit,
        model: pm.Model,
        context: Context | None,
        seed: int,
        *,
        world: pm.Model | None = None,
        regret: float | None = None,
        true_values: np.ndarray | None = None,
        study: xr.Dataset | None = None,
        note: str = "",
        is_in_order: bool = True,
    ) -> "Findings":
        arms = bandit.summary(context)
        if true_values is None:
            arms["next_share"] = bandit.traffic_split(context).values
        else:
            arms["true_value"] = true_values
        horizon = max(int(arms["pulls"].sum()), 1)
        bounds = regret_bounds(model, horizon, world=world, context=list(context or ()))
        return cls(
            bandit,
            context,
            seed,
            arms,
            bandit.diagnose(context),
            bounds,
            regret,
            study,
            note,
            is_in_order,
        )

    @property
    def conclusion(self) -> str:
        best, rounds = self.arms["prob_best"].idxmax(), self.arms["pulls"].sum()
        chance, loss = self.arms.loc[[best], ["prob_best", "expected_loss"]].iloc[0]
        chance_text = "over 99%" if chance > 0.99 else f"{chance:.0%}"
        if chance >= _CLEAR_LEAD:
            finding = f"arm {best} is the best, with probability {chance_text}"
        else:
            finding = (
                f"no arm is clearly the best: arm {best} leads, with probability {chance_text}"
            )
        cost = (
            f", and settling on it would lose an expected {loss:.2g} a round"
            if np.isfinite(loss)
            else ""
        )
        regret = "" if self.regret is None else f" The regret was {number(self.regret)}."
        return f"After {rounds:,} rounds, {finding}{cost}.{regret}"

    @property
    def theory(self) -> str:
        entropy, bound = (
            f"H(P₀) = {self.diagnosis.prior_entropy:.3f} nats",
            self.bounds.loc["entropy"],
        )
        if not bound["applies"]:
            return f"{entropy}. The entropy bound does not apply: {bound['reason']}."
        weak = " That is more than the worst arm would lose." if bound["vacuous"] else ""
        return (
            f"{entropy}, so the entropy bound on Thompson sampling's Bayesian regret over "
            f"{self.arms['pulls'].sum():,} rounds is {bound['value']:,.1f}.{weak}"
        )

    @property
    def comparison(self) -> pd.DataFrame | None:
        if self.study is None:
            return None
        names = self.study["agent"].values.tolist()
        return (
            summarize(self.study, names[0] if names[1:] else None)
            .droplevel("world")
            .rename_axis("policy")
        )

    @property
    def comparison_title(self) -> str:
        assert self.study is not None
        horizon, replications = self.study.attrs["horizon"], self.study.sizes["replication"]
        return f"Regret after {horizon:,} rounds, over {replications:,} replications"
