"""Findings as text for people and as JSON for programs."""

import json
from dataclasses import asdict
from math import isfinite
from typing import Any

import pandas as pd

from bayesbandit.analysis.wording import number
from bayesbandit.cli import printable
from bayesbandit.cli.decision import Decision
from bayesbandit.cli.findings import Findings

_IN_MODEL_ORDER = 12


def as_text(findings: Findings) -> str:
    sections = [printable(findings.conclusion), _lines(findings.scope, *findings.news)]
    for labels, decision in findings.segments.items():
        title = f"{findings.segment_name(labels)}. {decision.headline} {decision.reason}"
        sections.append(f"{printable(title)}\n{_arms(decision)}")
    sections += [
        "" if findings.segments else _arms(findings.decision),
        _lines(*repr(findings.bandit).splitlines()),
        _lines(*f"Diagnostics: {findings.diagnosis!r}".splitlines()),
        findings.theory,
    ]
    if findings.comparison is not None:
        sections.append(f"{findings.comparison_title}\n{_table(findings.comparison)}")
    seed = "" if findings.seed is None else f"Seed: {findings.seed}"
    return "\n\n".join(filter(None, [*sections, seed]))


def _lines(*lines: str) -> str:
    return "\n".join(map(printable, lines))


def _arms(decision: Decision) -> str:
    arms = decision.arms
    if len(arms) > _IN_MODEL_ORDER:
        arms = arms.sort_values("prob_best", ascending=False, kind="stable")
    chances = [name for name in arms if name.startswith("prob_") or name == "next_share"]
    return _table(arms.round(dict.fromkeys(chances, 3)))


def _table(frame: pd.DataFrame) -> str:
    with pd.option_context("display.max_colwidth", None):
        return frame.rename(index=printable).to_string(float_format=number, na_rep="–")


def as_json(findings: Findings) -> str:
    diagnosis = findings.diagnosis
    report = {
        "conclusion": findings.conclusion,
        "inference": findings.bandit.inference,
        "policy": repr(findings.bandit.policy),
        "rounds": findings.rounds,
        **_decision(findings.decision),
        "prior_entropy": diagnosis.prior_entropy,
        "entropy": diagnosis.entropy,
        "scope": findings.scope,
        "metric": findings.question.metric,
        "minimize": findings.question.minimize,
        "control": findings.question.control,
        "retired": findings.bandit.retired,
        "news": list(findings.news),
        "context": findings.context,
        "diagnostics": {"ok": diagnosis.ok, "problems": diagnosis.problems, **asdict(diagnosis)},
        "bounds": findings.bounds.to_dict("index"),
        "seed": findings.seed,
    }
    if findings.segments:
        report["segments"] = [
            {"segment": dict(zip(findings.question.by, labels, strict=True)), **_decision(decision)}
            for labels, decision in findings.segments.items()
        ]
        # One context's verdict must not pass for that of all.
        stop = all(decision.verdict.stop for decision in findings.segments.values())
        report["verdict"] = {"stop": stop, "arm": None, "reason": findings.headline}
    if findings.played:
        report["regret"] = findings.played.regret
    if findings.comparison is not None:
        report["study"] = findings.comparison.reset_index().to_dict("records")
    return json.dumps(_strict(report), indent=2, allow_nan=False, default=str)


def _decision(decision: Decision) -> dict[str, Any]:
    arms = decision.arms
    return {
        "verdict": asdict(decision.verdict) | {"tolerance": decision.tolerance},
        "best_arm": arms["prob_best"].idxmax(),
        "prob_best": arms["prob_best"].rename(index=str).to_dict(),
        "arms": arms.reset_index().to_dict("records"),
    }


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not isfinite(value) else value
