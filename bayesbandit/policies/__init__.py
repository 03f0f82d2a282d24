"""Policies. Each is written once, over a leading axis of replications."""

from bayesbandit.policies.base import IndexPolicy, Policy
from bayesbandit.policies.baselines import EpsilonGreedy, Uniform
from bayesbandit.policies.ids import IDS
from bayesbandit.policies.minimum_share import MinimumShare
from bayesbandit.policies.optimism import KLUCB, UCB, UCB1, BayesUCB, HoeffdingUCB
from bayesbandit.policies.situation import Situation
from bayesbandit.policies.slates import Cascade, Slate
from bayesbandit.policies.thompson import Thompson, TopTwo

__all__ = [
    "IDS",
    "KLUCB",
    "UCB",
    "UCB1",
    "BayesUCB",
    "Cascade",
    "EpsilonGreedy",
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
