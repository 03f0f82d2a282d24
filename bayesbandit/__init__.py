"""Bayesian bandits from any PyMC model."""

from importlib import import_module
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

__version__ = version("bayesbandit")

# Names load on first use, so that `bayesbandit --help` need not import PyMC.
_MODULES = {
    "bandit": ["Bandit", "load", "from_pymc", "from_bambi"],
    "evaluation": ["evaluate"],
    "priors": ["fit_prior"],
    "errors": ["DataError", "InferenceError", "ModelError"],
    "policies": [
        *("Policy", "IndexPolicy", "Thompson", "TopTwo", "IDS", "BayesUCB", "EpsilonGreedy"),
        *("UCB", "HoeffdingUCB", "UCB1", "KLUCB", "Uniform", "MinimumShare"),
        *("Gittins", "Slate", "Cascade"),
    ],
    "studies": ["simulate"],
    "theory": ["prior_entropy", "regret_bounds"],
}
_SUBMODULES = ["models", "plots", "policies", "studies", "theory"]
_HOMES = {name: module for module, names in _MODULES.items() for name in names}
__all__ = [*_HOMES, *_SUBMODULES]

if TYPE_CHECKING:
    from bayesbandit.bandit.conversion import from_bambi as from_bambi
    from bayesbandit.bandit.conversion import from_pymc as from_pymc
    from bayesbandit.bandit.live import Bandit as Bandit
    from bayesbandit.bandit.live import load as load
    from bayesbandit.errors import DataError as DataError
    from bayesbandit.errors import InferenceError as InferenceError
    from bayesbandit.errors import ModelError as ModelError
    from bayesbandit.evaluation import evaluate as evaluate
    from bayesbandit.policies import *  # noqa: F403
    from bayesbandit.priors.fitting import fit_prior as fit_prior
    from bayesbandit.studies import simulate as simulate
    from bayesbandit.theory import prior_entropy as prior_entropy
    from bayesbandit.theory import regret_bounds as regret_bounds


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
