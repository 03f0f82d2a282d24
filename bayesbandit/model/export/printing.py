"""A model's formulas. PyMC's own printer hides every array and expression."""

import numpy as np
import pymc as pm
import pytensor.scalar as ps
from pymc.distributions.transforms import Ordered
from pymc.distributions.truncated import TruncatedRV
from pymc.logprob.abstract import MeasurableOp
from pytensor.compile import ViewOp
from pytensor.graph import Constant, Variable, ancestors
from pytensor.tensor.basic import Alloc, Join, ScalarFromTensor
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Dot
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.shape import SpecifyShape
from pytensor.tensor.subtensor import Subtensor
from pytensor.tensor.type_other import NoneTypeT

from bayesbandit.graph.batchable import dense
from bayesbandit.graph.nodes import core_op
from bayesbandit.model.distributions.families import family_name, parameters_of, untruncated
from bayesbandit.model.reading.model_graph import ModelGraph
from bayesbandit.schema.names import VALUE

_INFIX = {ps.Add: "+", ps.Sub: "-", ps.Mul: "*", ps.TrueDiv: "/", ps.Pow: "**", Dot: "@"}
_UNSEEN = DimShuffle, SpecifyShape, Alloc, ViewOp, ScalarFromTensor, ps.Cast, ps.Identity
_PRECEDENCE = {"+": 1, "-": 1, "*": 2, "/": 2, "@": 2, "**": 3}
# A formula longer or deeper than this does not help, and is shown as f(its parents).
_LONGEST, _DEEPEST = 60, 12


def formulas(model: ModelGraph) -> tuple[list[str], str, str]:
    """The lines of the prior, those of the likelihood as one text, and what an arm is worth."""
    source, name, printer = model.source, model.outcome.name, _Printer(model)
    prior = [f"{rv.name} ~ {printer.distribution(rv)}{_order(model, rv)}" for rv in model.latents]
    prior += [f"{rv.name} ~ {printer.distribution(rv)}, observed" for rv in source.observed_RVs]
    prior += [f"{v.name} ~ Potential({printer.definition(v)})" for v in source.potentials]
    derived = {v.name: f"{v.name} = {printer.definition(v)}" for v in source.deterministics}
    value = derived.pop(VALUE, f"the mean of {name}")
    outcomes = model.outcomes_in_order
    likelihood = [derived.pop(v.name) for v in source.deterministics if model.is_per_round(v)]
    likelihood += [f"{o.name} ~ {printer.distribution(o.rv)}" for o in outcomes]
    return [*prior, *derived.values()], "\n".join(likelihood), value


def _order(model: ModelGraph, rv: Variable) -> str:
    transform = model.source.rvs_to_transforms[rv]
    parts = getattr(transform, "transform_list", [transform])
    return ", ordered" if any(isinstance(part, Ordered) for part in parts) else ""


class _Printer:
    def __init__(self, model: ModelGraph) -> None:
        self._model = model
        self._named = list(model.source.named_vars.values())

    def distribution(self, rv: Variable) -> str:
        op = rv.owner.op
        if isinstance(op, TruncatedRV):
            limits = ", ".join(map(self._text, rv.owner.inputs[-2:]))
            return f"Truncated({self.distribution(untruncated(rv))}, {limits})"
        if getattr(op, "extended_signature", True):
            parameters = parameters_of(rv)
        else:
            parameters = [
                v for v in rv.owner.inputs if not isinstance(v.type, RandomType | NoneTypeT)
            ]
        if isinstance(op, pm.Gamma | pm.Exponential):
            # PyMC keeps a scale, and users write a rate.
            scale = parameters[-1]
            while isinstance(scale.owner and scale.owner.op, DimShuffle):
                scale = scale.owner.inputs[0]
            is_inverted = isinstance(core_op(scale), ps.Reciprocal)
            parameters[-1] = scale.owner.inputs[0] if is_inverted else 1 / scale
        elif isinstance(op, pm.HalfNormal):
            parameters = parameters[1:]
        return f"{family_name(rv)}({', '.join(self._brief(p, self._text(p)) for p in parameters)})"

    def definition(self, variable: Variable) -> str:
        return self._brief(variable, self._operation(variable, 0, 0))

    def _brief(self, variable: Variable, text: str) -> str:
        return text if len(text) <= _LONGEST else self._opaque(variable)

    def _parents(self, variable: Variable) -> list[Variable]:
        others = [v for v in self._named if v is not variable]
        reached = set(ancestors([variable], blockers=others))
        return [v for v in others if v in reached]

    def _opaque(self, variable: Variable) -> str:
        return f"f({', '.join(parent.name for parent in self._parents(variable))})"

    def _text(self, variable: Variable, binding: int = 0, depth: int = 0) -> str:
        if variable in self._named:
            return variable.name
        if isinstance(variable.owner and variable.owner.op, MeasurableOp):
            return self.distribution(variable)
        return self._operation(variable, binding, depth)

    def _operation(self, variable: Variable, binding: int, depth: int) -> str:
        if not self._parents(variable):
            [folded] = self._model.plain([variable])
            if isinstance(folded, Constant):
                return _numbers(np.asarray(dense(folded).data))
        if variable.owner is None or depth > _DEEPEST:
            return self._opaque(variable)
        op, inputs = variable.owner.op, variable.owner.inputs
        kind = core_op(variable)
        if isinstance(kind, _UNSEEN):
            return self._text(inputs[0], binding, depth)
        if isinstance(kind, ps.Second):
            return self._text(inputs[1], binding, depth)
        if isinstance(kind, ps.Neg):
            return f"-{self._text(inputs[0], 3, depth + 1)}"
        if isinstance(kind, Join):
            return f"[{', '.join(self._text(part, 0, depth + 1) for part in inputs)}]"
        if isinstance(op, Subtensor) and op.idx_list == (0,):
            return f"{self._text(inputs[0], 4, depth + 1)}[{self._text(inputs[1])}]"
        if symbol := _INFIX.get(type(kind)):
            level = _PRECEDENCE[symbol]
            bindings = [level + (symbol == "**"), *[level + 1] * (len(inputs) - 1)]
            text = f" {symbol} ".join(
                self._text(part, own, depth + 1) for part, own in zip(inputs, bindings, strict=True)
            )
            return f"({text})" if level < binding else text
        if isinstance(kind, ps.ScalarOp):
            parts = ", ".join(self._text(part, 0, depth + 1) for part in inputs)
            return f"{type(kind).__name__.lower()}({parts})"
        return self._opaque(variable)


def _numbers(array: np.ndarray) -> str:
    if array.size and np.all(array == array.flat[0]):
        return f"{array.flat[0]:.4g}"
    if array.squeeze().ndim != 1:
        return f"<{'×'.join(map(str, array.shape))} array>"
    shown = [f"{number:.4g}" for number in array.ravel()[:6]]
    return f"[{', '.join(shown)}{', …' if array.size > 6 else ''}]"
