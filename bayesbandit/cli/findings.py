"""Everything that a report says, whether it is printed, sent as JSON or shown as a page."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from bayesbandit.analysis.diagnosis import Diagnosis
from bayesbandit.bandit import Bandit
from bayesbandit.problem.contexts import Context
from bayesbandit.studies import summarize
from bayesbandit.studies.single import Played
from bayesbandit.theory import regret_bounds

_CLEAR_LEAD = 0.95


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


@dataclass(frozen=True)
class Findings:
    """``world`` and ``played`` are there for a simulated run, and ``study`` for several."""

    bandit: Bandit
    model: pm.Model
    context: Context | None
    seed: int
    note: str
    world: pm.Model | None = None
    played: Played | None = None
    study: xr.Dataset | None = None
    is_in_order: bool = True
    """Whether the history's rows are in order of time, as totals are not."""

    @cached_property
    def arms(self) -> pd.DataFrame:
        arms = self.bandit.summary(self.context)
        if self.played:
            return arms.assign(true_value=self.played.true_values)
        return arms.assign(next_share=self.bandit.traffic_split(self.context).values)

    @cached_property
    def diagnosis(self) -> Diagnosis:
        return self.bandit.diagnose(self.context)

    @cached_property
    def bounds(self) -> pd.DataFrame:
        horizon, names = max(int(self.arms["pulls"].sum()), 1), list(self.context or ())
        return regret_bounds(self.model, horizon, world=self.world, context=names)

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
        cost = f", and settling on it would lose an expected {loss:.2g} a round"
        regret = f" The regret was {number(self.played.regret)}." if self.played else ""
        return f"After {rounds:,} rounds, {finding}{cost if np.isfinite(loss) else ''}.{regret}"

    @property
    def theory(self) -> str:
        entropy = f"H(P₀) = {self.diagnosis.prior_entropy:.3f} nats"
        bound = self.bounds.loc["entropy"]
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
        table = summarize(self.study, names[0] if names[1:] else None)
        return table.droplevel("world").rename_axis("policy")

    @property
    def comparison_title(self) -> str:
        assert self.study is not None
        horizon, replications = self.study.attrs["horizon"], self.study.sizes["replication"]
        return f"Regret after {horizon:,} rounds, over {replications:,} replications"
