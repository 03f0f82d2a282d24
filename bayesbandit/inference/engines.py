"""The engines, and the choice among them."""

from typing import Any

from bayesbandit.errors import ModelError
from bayesbandit.inference.conjugate.engine import ConjugateEngine
from bayesbandit.inference.engine import Engine, engine_of
from bayesbandit.inference.laplace import LaplaceEngine
from bayesbandit.inference.moving.filtering import ParticleFilterEngine
from bayesbandit.inference.moving.kalman import KalmanEngine
from bayesbandit.inference.moving.lattice import LatticeEngine
from bayesbandit.inference.quadrature import QuadratureEngine
from bayesbandit.inference.sampling import SamplingEngine
from bayesbandit.model.problem import Problem

ENGINES: list[type[Engine[Any]]] = [
    ConjugateEngine,
    QuadratureEngine,
    SamplingEngine,
    LaplaceEngine,
    KalmanEngine,
    LatticeEngine,
    ParticleFilterEngine,
]
"""In order of preference."""


def choose_engine(problem: Problem, inference: str = "auto", is_still: bool = False) -> Engine[Any]:
    """One that ``is_still`` serves the first period alone."""
    if inference not in (words := ["auto", *dict.fromkeys(kind.inference for kind in ENGINES)]):
        raise ValueError(f"inference must be one of {words}, not {inference!r}.")
    objection: str | None = "it has moving parameters"
    for kind in (own for own in ENGINES if own.moves == (problem.moves and not is_still)):
        if kind.inference == inference or (inference == "auto" and kind.is_automatic):
            if (objection := kind.objection(problem)) is None:
                return engine_of(problem, kind)
            if inference != "auto":
                break
    raise ModelError(f"The model does not suit {inference}: {objection}. Use inference='auto'.")


def why_chosen(engine: Engine[Any], inference: str) -> str:
    """Its own reason or else, if nobody asked for it, why the first in preference would not do."""
    if engine.reason or inference != "auto":
        return engine.reason or "as requested"
    return ENGINES[0].objection(engine.problem) or ""
