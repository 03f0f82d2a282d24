"""One joint draw of a posterior, with its labels."""

from weakref import WeakKeyDictionary

import numpy as np
import xarray as xr

from bayesbandit.analysis.datatree import labelled
from bayesbandit.inference.posterior import Posterior
from bayesbandit.model.export.variables import named_draws
from bayesbandit.model.problem import Problem

# Building a Dataset's indexes costs many times what filling a copy of one does.
_templates: WeakKeyDictionary[Problem, dict[tuple[str, ...], xr.Dataset]] = WeakKeyDictionary()


def draw_from(posterior: Posterior, context: np.ndarray) -> xr.Dataset:
    problem = posterior.problem
    draws = named_draws(problem.graph, posterior.draw_parameters(1), context)
    arrays = {name: values[0, 0] for name, values in draws.items()}
    templates = _templates.setdefault(problem, {})
    if (names := tuple(arrays)) not in templates:
        own = labelled(problem, arrays, ()).drop_attrs()
        templates[names] = own.assign_coords(arm=problem.arms.index)
    template = templates[names]
    return template.copy(data=dict(zip(template.data_vars, arrays.values(), strict=True)))
