"""What a model's structure says about its modes. A wrong yes costs only time."""

import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV
from pymc.distributions.distribution import DiracDeltaRV
from pytensor.graph import Variable, ancestors
from pytensor.graph.traversal import toposort
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky
from pytensor.tensor.math import Dot

from bayesbandit.graph.nodes import core_op
from bayesbandit.graph.pymc_internals import AnyMixtureRV
from bayesbandit.model.distributions.families import is_discrete
from bayesbandit.model.reading.model_graph import ModelGraph

# Where PyMC's plain families are defined: not mixtures, censored or custom distributions.
_PLAIN_MODULES = {
    "pytensor.tensor.random.basic",
    *(f"pymc.distributions.{name}" for name in ("continuous", "multivariate", "timeseries")),
}
_ROBUST = (
    *(pm.StudentT, pm.MvStudentT, pm.SkewStudentT, pm.Cauchy, pm.Mixture),
    *(CustomDistRV, CustomSymbolicDistRV),
)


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
    rvs = [outcome.rv for outcome in model.outcomes if not outcome.support.is_discrete]
    plain = [rv.owner.inputs[0] if isinstance(rv.owner.op, pm.Censored) else rv for rv in rvs]
    return any(isinstance(_family(rv), _ROBUST) for rv in plain)


def suits_a_chain(model: ModelGraph) -> bool:
    """False where the model itself hints at what a gradient cannot cross: walls, jumps or modes."""
    if model.source.potentials or any(o.support.depends_on_parameters for o in model.outcomes):
        return False
    rvs = model.source.basic_RVs
    return not any(map(is_discrete, model.latents)) and all(map(_has_one_peak, rvs))


def _has_one_peak(rv: Variable) -> bool:
    """As far as its family tells. A hurdle is a mixture, but each reward has only one source."""
    op = rv.owner.op
    if isinstance(op, AnyMixtureRV):
        is_point = [isinstance(part.owner.op, DiracDeltaRV) for part in rv.owner.inputs[2:]]
        return len(is_point) > 1 and is_point.count(False) == 1
    return not isinstance(op, pm.Interpolated | pm.VonMises | CustomDistRV | CustomSymbolicDistRV)


def _family(rv: Variable) -> object:
    return getattr(rv.owner.op, "base_rv_op", rv.owner.op)


def _folds(model: ModelGraph) -> bool:
    """Whether some function of the parameters is periodic, or loses a sign that is unknown."""
    variables = model.source.basic_RVs
    arguments = [v for rv in variables for v in rv.owner.inputs if isinstance(v, pt.TensorVariable)]
    graphs = model.plain(arguments)
    nodes, varying = list(toposort(graphs)), set(model.parameters)
    # A covariance and its Cholesky factor have entries of both signs, and yet determine each other.
    covariances = [rv.owner.inputs[-1] for rv in variables if isinstance(rv.owner.op, pm.MvNormal)]
    roots = [node.outputs[0] for node in nodes if isinstance(core_op(node.outputs[0]), Cholesky)]
    unique = set(ancestors([*roots, *(graphs[arguments.index(c)] for c in covariances)]))
    unique -= set(model.parameters) - {
        v for v, rv in zip(model.parameters, model.latents, strict=True) if rv.owner.op.ndim_supp
    }
    for node in nodes:
        if inputs := [variable for variable in node.inputs if variable in varying]:
            varying.update(node.outputs)
            op = core_op(node.outputs[0])
            if isinstance(op, DimShuffle) and inputs[0] in unique:
                unique.update(node.outputs)
            signed = [v for v in inputs if model.bounds[v][0] < 0 < model.bounds[v][1]]
            n_signed = sum(v not in unique for v in signed)
            if (
                isinstance(op, ps.Sin | ps.Cos | ps.Tan)
                or (n_signed and isinstance(op, ps.Sqr | ps.Abs | ps.Pow | ps.Cosh))
                or (n_signed > 1 and isinstance(op, ps.Mul | ps.TrueDiv | Dot))
            ):
                return True
    return False
