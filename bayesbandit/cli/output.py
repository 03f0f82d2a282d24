"""A report as text for people and as JSON for programs."""

import json
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import pandas as pd
import pymc as pm
import xarray as xr

from bayesbandit.analysis.summary import CONTROL_COLUMNS
from bayesbandit.analysis.verdict import Decision, Report
from bayesbandit.analysis.wording import counted, number
from bayesbandit.bandit.live import Bandit
from bayesbandit.cli import printable
from bayesbandit.log.job import Job
from bayesbandit.model.problem import is_minimized
from bayesbandit.studies import summarize
from bayesbandit.theory import regret_bounds

_IN_MODEL_ORDER = 12


@dataclass(frozen=True, kw_only=True)
class Printout(Report):
    """A report, with what the command did to get it.

    Attributes
    ----------
    world, regret, study
        Of a simulated run. There is a study only if there were several.
    """

    bandit: Bandit
    seed: int | None
    job: Job | None = None
    world: pm.Model | None = None
    regret: float | None = None
    study: xr.Dataset | None = None

    @property
    def news(self) -> list[str]:
        """What the reader might not expect, then the columns, and then what each log did."""
        if self.job is None:
            return []
        pairs = [f"{key} from {', '.join(own)}" for key, own in self.job.columns.items()]
        return [
            *self.job.news,
            f"Columns: {'; '.join(pairs)}.",
            *(
                f"{file}: {counted(added)} added, {replaced:,} replaced, {repeated:,} repeated."
                for file, added, replaced, repeated in self.job.counts
            ),
        ]

    @property
    def regret_in_words(self) -> str:
        return "" if self.regret is None else f"The regret was {number(self.regret)}."

    @property
    def conclusion(self) -> str:
        reason = "" if self.segments else self.decision.verdict.reason
        return " ".join(filter(None, [self.headline, reason, self.regret_in_words]))

    @cached_property
    def bounds(self) -> pd.DataFrame:
        return regret_bounds(self.bandit, max(self.rounds, 1), world=self.world)

    @property
    def theory(self) -> str:
        entropy = f"H(P₀) = {self.diagnosis.prior_entropy:.3f} nats"
        bound = self.bounds.loc["entropy"]
        if not bound["applies"]:
            return f"{entropy}. The entropy bound does not apply: {bound['reason']}."
        weak = " That is more than the worst arm would lose." if bound["vacuous"] else ""
        return (
            f"{entropy}, so the entropy bound on Thompson sampling's Bayesian regret over "
            f"{counted(self.rounds)} is {bound['value']:,.1f}.{weak}"
        )


def comparison(study: xr.Dataset) -> tuple[str, pd.DataFrame]:
    """A title, and the policies' regrets with their differences from the first."""
    first, *others = study["agent"].values.tolist()
    horizon, replications = study.attrs["horizon"], study.sizes["replication"]
    return (
        f"Regret after {horizon:,} rounds, over {replications:,} replications",
        summarize(study, first if others else None).droplevel("world").rename_axis("policy"),
    )


def as_text(report: Printout) -> str:
    tables = [
        f"{printable(f'{report.segment_name(labels)}. {own.verdict}')}\n{_arms(report, own)}"
        for labels, own in report.segments.items()
    ]
    sections = [
        printable(report.conclusion),
        _lines(report.scope, *report.news),
        *(tables or [_arms(report, report.decision)]),
        _lines(*repr(report.bandit).splitlines()),
        _lines(*f"Diagnostics: {report.diagnosis!r}".splitlines()),
        report.theory,
    ]
    if report.study is not None:
        title, regrets = comparison(report.study)
        sections.append(f"{title}\n{_table(regrets)}")
    seed = "" if report.seed is None else f"Seed: {report.seed}"
    return "\n\n".join(filter(None, [*sections, seed]))


def _lines(*lines: str) -> str:
    return "\n".join(map(printable, lines))


def _asked_for(report: Report, table: pd.DataFrame) -> pd.DataFrame:
    """The summary and the split, with lift only if there is a control."""
    return table.drop(columns=["here", *(CONTROL_COLUMNS if report.control is None else [])])


def _arms(report: Report, decision: Decision) -> str:
    arms = decision.ranked if len(decision.table) > _IN_MODEL_ORDER else decision.table
    chances = dict.fromkeys(["prob_best", "prob_safe", "prob_beats_control", "next_share"], 3)
    return _table(_asked_for(report, arms.round(chances)))


def _table(frame: pd.DataFrame) -> str:
    return frame.rename(index=printable).to_string(float_format=number, na_rep="–")


def as_json(report: Printout) -> str:
    diagnosis = report.diagnosis
    data = {
        "conclusion": report.conclusion,
        "inference": report.bandit.inference,
        "policy": repr(report.bandit.policy),
        "rounds": report.rounds,
        **_decision(report, report.decision),
        "prior_entropy": diagnosis.prior_entropy,
        "entropy": diagnosis.entropy,
        "scope": report.scope,
        "metric": report.metric,
        "minimize": is_minimized(report.view.problem),
        "control": report.control,
        "retired": report.bandit.retired,
        "news": report.job.news if report.job else [],
        "context": report.context,
        "diagnostics": {"ok": diagnosis.ok, "problems": diagnosis.problems, **asdict(diagnosis)},
        "bounds": report.bounds.to_dict("index"),
        "seed": report.seed,
    }
    if report.segments:
        data["segments"] = [
            {"segment": dict(zip(report.by, labels, strict=True)), **_decision(report, decision)}
            for labels, decision in report.segments.items()
        ]
        # One context's verdict must not pass for that of all.
        data["verdict"] = {"stop": report.stop, "arm": None, "reason": report.headline}
    if report.job is not None:
        data["columns"] = report.job.columns
        data["logs"] = [count._asdict() for count in report.job.counts]
    if report.regret is not None:
        data["regret"] = report.regret
    if report.study is not None:
        data["study"] = comparison(report.study)[1].reset_index().to_dict("records")
    # JSON has no NaN or infinity, so they become null.
    loose = json.dumps(
        data, default=lambda own: own.tolist() if hasattr(own, "tolist") else str(own)
    )
    return json.dumps(json.loads(loose, parse_constant=lambda _: None), indent=2)


def _decision(report: Report, decision: Decision) -> dict[str, Any]:
    return {
        "verdict": asdict(decision.verdict),
        "best_arm": decision.verdict.leader,
        "prob_best": decision.table["prob_best"].rename(index=str).to_dict(),
        "arms": _asked_for(report, decision.table).reset_index().to_dict("records"),
    }
