"""How a model's parameters move from one period to the next."""

from functools import cached_property

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Variable

from bayesbandit.errors import ModelError
from bayesbandit.graph.sampling import ForwardSampler
from bayesbandit.model.reading.model_graph import ModelGraph
from bayesbandit.model.reading.refusals import working_on
from bayesbandit.schema.labels import listing


class Motion:
    """``graphs`` has each moving parameter's next value: a plain, random graph of ``parameters``.

    Attributes
    ----------
    is_moving : ndarray of bool
        For each element of the flat vector of parameters.
    """

    def __init__(self, model: ModelGraph) -> None:
        self._model, self.is_moving = model, np.zeros(model.layout.size, dtype=bool)
        self.names = [rv.name for rv in model.steps]
        for name in self.names:
            self.is_moving[model.layout.slices[name]] = True
        with working_on("A step"):
            self.graphs: list[Variable] = model.plain(
                [pt.cast(step, "float64") for step in model.steps.values()]
            )
        self._refuse_invalid_rounds()

    def step(self, rng: np.random.Generator, parameters: np.ndarray) -> None:
        """In place, for parameters shaped (draw, parameter)."""
        layout = self._model.layout
        draws = self._sampler(rng, len(parameters), *layout.split(parameters))
        # A step may be a view of another parameter, which must be read before it moves.
        for name, draw in zip(self.names, [np.array(own) for own in draws], strict=True):
            parameters[:, layout.slices[name]] = draw.reshape(len(parameters), -1)

    @cached_property
    def _sampler(self) -> ForwardSampler:
        with working_on("A step"):
            return ForwardSampler(self._model.parameters, self.graphs, by_quantile=True)

    def _refuse_invalid_rounds(self) -> None:
        """A step may take a parameter beyond its first prior's range, if a round allows that."""
        model, probes = self._model, self._model.probes
        for rv in model.steps:
            reach = model.bounds[model.parameters[model.latents.index(rv)]]
            for end, limit in zip(model.range_of(rv), reach, strict=True):
                if np.isfinite(limit) or np.isinf(end).any():
                    continue
                points = probes.parameters.copy()
                points[:, model.layout.slices[rv.name]] = (end + np.sign(limit) / 2).ravel()
                logp = probes.evaluate(pt.add(*model.logps.values()), probes.at(points))
                if not np.isfinite(logp).any():
                    raise ModelError(
                        f"'next_{rv.name}' can pass {end.flat[0]:g}, where "
                        f"{listing([o.name for o in model.outcomes])} is not defined. Truncate the "
                        "step, or let a logit or a logarithm move instead."
                    )
