"""The engines, and the choice among them."""

from bayesbandit.errors import ModelError
from bayesbandit.inference.conjugate.product import FAMILIES, ProductPosterior
from bayesbandit.inference.posterior import Posterior
from bayesbandit.inference.sampling import SampledPosterior
from bayesbandit.model.problem import Problem

ENGINES: list[type[Posterior]] = [*FAMILIES, ProductPosterior, SampledPosterior]
"""In order of preference."""


def choose_engine(problem: Problem, inference: str = "auto") -> type[Posterior]:
    words = ["auto", *dict.fromkeys(engine.inference for engine in ENGINES)]
    if inference not in words:
        raise ValueError(f"inference must be one of {words}, not {inference!r}.")
    for engine in ENGINES:
        if inference in ("auto", engine.inference) and engine.suits(problem):
            return engine
    raise ModelError(f"The model is not {inference}: {problem.conjugacy}. Use inference='auto'.")
