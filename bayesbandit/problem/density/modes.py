"""What a model's structure says about its modes. A wrong yes costs only time."""

import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV
from pytensor.graph import Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor.math import Dot

from bayesbandit.problem.distributions.families import is_discrete
from bayesbandit.problem.graph.nodes import core_op
from bayesbandit.problem.reading.model_graph import ModelGraph

# Where PyMC's plain families are defined: not mixtures, censored or custom distributions.
_PLAIN_MODULES = {
    "pytensor.tensor.random.basic",
    *(f"pymc.distributions.{name}" for name in ("continuous", "multivariate", "timeseries")),
}
_ROBUST = pm.StudentT, pm.SkewStudentT, pm.Cauchy, pm.Mixture, CustomDistRV, CustomSymbolicDistRV


def prior_has_modes(model: ModelGraph) -> bool:
    """False only if every variable is of a continuous family that has one mode."""
    return not all(
        type(family := _family(rv)).__module__ in _PLAIN_MODULES
        and not (is_discrete(rv) or isinstance(family, pm.Interpolated))
        for rv in model.latents
    )


def may_have_modes(model: ModelGraph) -> bool:
    """Whether the prior may have several, or parameters far apart may predict the same rewards."""
    return prior_has_modes(model) or bool(model.source.potentials) or _folds(model)


def can_ignore_outliers(model: ModelGraph) -> bool:
    """Whether the likelihood may give up on some rows, and so have a mode for each cluster."""
    reward = model.outcome
    plain = reward.owner.inputs[0] if isinstance(reward.owner.op, pm.Censored) else reward
    return isinstance(_family(plain), _ROBUST) and not is_discrete(reward)


def _family(rv: Variable) -> object:
    return getattr(rv.owner.op, "base_rv_op", rv.owner.op)


def _folds(model: ModelGraph) -> bool:
    """Whether some function of the parameters is periodic, or loses a sign that is unknown."""
    variables = [model.outcome, *model.latents, *model.source.observed_RVs]
    arguments = [v for rv in variables for v in rv.owner.inputs if isinstance(v, pt.TensorVariable)]
    varying = set(model.parameters)
    for node in toposort(model.plain(arguments)):
        if inputs := [variable for variable in node.inputs if variable in varying]:
            varying.update(node.outputs)
            op = core_op(node.outputs[0])
            n_signed = sum(model.bounds[v][0] < 0 < model.bounds[v][1] for v in inputs)
            if (
                isinstance(op, ps.Sin | ps.Cos | ps.Tan)
                or (n_signed and isinstance(op, ps.Sqr | ps.Abs | ps.Pow | ps.Cosh))
                or (n_signed > 1 and isinstance(op, ps.Mul | ps.TrueDiv | Dot))
            ):
                return True
    return False
