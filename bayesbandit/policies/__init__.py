"""Policies. Each is written once, over a leading axis of replications.

Those listed here are saved as plain data, so that reading one runs no code from a file.
"""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from bayesbandit.errors import DataError
from bayesbandit.policies.base import IndexPolicy, Policy, Situation
from bayesbandit.policies.forced_exploration import EpsilonGreedy, MinimumShare, Uniform
from bayesbandit.policies.gittins import Gittins
from bayesbandit.policies.optimism import KLUCB, UCB, UCB1, BayesUCB, HoeffdingUCB
from bayesbandit.policies.sampling import IDS, Thompson, TopTwo
from bayesbandit.policies.slates import Cascade, Slate
from bayesbandit.schema.labels import Arms

__all__ = [
    "IDS",
    "KLUCB",
    "UCB",
    "UCB1",
    "BayesUCB",
    "Cascade",
    "EpsilonGreedy",
    "Gittins",
    "HoeffdingUCB",
    "IndexPolicy",
    "MinimumShare",
    "Policy",
    "Situation",
    "Slate",
    "Thompson",
    "TopTwo",
    "Uniform",
]

BUILT_IN: dict[str, Any] = {
    name: kind
    for name in __all__
    if issubclass(kind := globals()[name], Policy) and not kind.__abstractmethods__
}


def policy_to_data(policy: Any) -> dict[str, Any]:
    name = type(policy).__name__
    if BUILT_IN.get(name) is not type(policy):
        return {"own": name}
    if isinstance(policy, MinimumShare):
        share: Any = policy.share
        is_by_arm = isinstance(share, Mapping)
        shares = {str(a): float(s) for a, s in share.items()} if is_by_arm else float(share)
        return {"name": name, "policy": policy_to_data(policy.policy), "share": shares}
    settings = {field.name: getattr(policy, field.name) for field in fields(policy) if field.repr}
    return {"name": name} | {
        key: None if value is None else float(value) for key, value in settings.items()
    }


def policy_from_data(data: Mapping[str, Any], arms: Arms) -> Policy:
    if "own" in data:
        raise DataError(
            f"The bandit was saved with a policy of your own, {data['own']}, and files hold no "
            "code. Pass it again, as load(path, model, policy=...)."
        )
    settings = dict(data)
    if (kind := BUILT_IN.get(settings.pop("name", ""))) is None:
        raise DataError(f"The file is damaged: {dict(data)} is no policy. Pass one as policy=.")
    if kind is MinimumShare:
        settings["policy"] = policy_from_data(settings["policy"], arms)
        if isinstance(share := settings["share"], Mapping):
            settings["share"] = {arms.labels[arms.position(text)]: share[text] for text in share}
    return kind(**settings)
