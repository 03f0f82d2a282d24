"""Findings as text for people and as JSON for programs."""

import json
from dataclasses import asdict
from math import isfinite
from typing import Any

import pandas as pd

from bayesbandit.cli import printable
from bayesbandit.cli.findings import Findings, number

_IN_MODEL_ORDER = 12


def as_text(findings: Findings) -> str:
    arms = findings.arms
    if len(arms) > _IN_MODEL_ORDER:
        arms = arms.sort_values("prob_best", ascending=False, kind="stable")
    sections = [
        "\n".join(map(printable, repr(findings.bandit).splitlines())),
        printable(findings.conclusion),
        _table(arms),
        findings.note,
        f"Diagnostics (ArviZ): {findings.diagnosis!r}",
        findings.theory,
    ]
    if findings.comparison is not None:
        sections.append(f"{findings.comparison_title}\n{_table(findings.comparison)}")
    return "\n\n".join(filter(None, [*sections, f"Seed: {findings.seed}"]))


def _table(frame: pd.DataFrame) -> str:
    with pd.option_context("display.max_colwidth", None):
        return frame.rename(index=printable).to_string(float_format=number)


def as_json(findings: Findings) -> str:
    diagnosis = findings.diagnosis
    report = {
        "conclusion": findings.conclusion,
        "inference": findings.bandit.inference,
        "policy": repr(findings.bandit.policy),
        "rounds": int(findings.arms["pulls"].sum()),
        "best_arm": findings.arms["prob_best"].idxmax(),
        "prob_best": findings.arms["prob_best"].rename(index=str).to_dict(),
        "prior_entropy": diagnosis.prior_entropy,
        "entropy": diagnosis.entropy,
        "arms": findings.arms.reset_index().to_dict("records"),
        "context": findings.context,
        "diagnostics": {"ok": diagnosis.ok, "problems": diagnosis.problems, **asdict(diagnosis)},
        "bounds": findings.bounds.to_dict("index"),
        "seed": findings.seed,
    }
    if findings.played:
        report["regret"] = findings.played.regret
    if findings.comparison is not None:
        report["study"] = findings.comparison.reset_index().to_dict("records")
    return json.dumps(_strict(report), indent=2, allow_nan=False, default=str)


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not isfinite(value) else value
