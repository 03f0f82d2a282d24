"""P₀, and a reference distribution that can be drawn from directly and stands near it.

Drawing each variable given its parents ignores Potentials, observed variables and constraining
transforms. Where the model has none of those the reference is P₀. Otherwise the sampler starts
from the reference and tempers in the *bridge*, log P₀ minus the log reference.
"""

from collections.abc import Container
from functools import cache, cached_property

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import support_point
from pymc.logprob.transforms import LogTransform
from pytensor.graph import Variable
from pytensor.graph.traversal import toposort
from pytensor.scan.op import Scan

from bayesbandit.errors import ModelError
from bayesbandit.graph.nodes import inputs_for, static_shape
from bayesbandit.graph.program import Program, compile_batched
from bayesbandit.graph.pymc_internals import has_default_transform
from bayesbandit.graph.sampling import ForwardSampler, with_rare_values_raised
from bayesbandit.graph.simplify import simplify
from bayesbandit.model.distributions.families import can_draw, is_discrete
from bayesbandit.model.reading.model_graph import ModelGraph
from bayesbandit.model.reading.probes import DRAWS, LOG_DENSITY_ERROR, Points, verify_prior_draws
from bayesbandit.model.reading.refusals import misread, working_on
from bayesbandit.schema.fields import Layout

# A stand-in needs only a rough centre and scale, and tails heavier than those it stands for.
_PILOT_DRAWS, _REFERENCE_NU = 200, 4.0
# An integer's input is spread over its cell, short of where it would round to the next.
_HALF_CELL = 0.499
# Draws that underflowed to the end of their support are put back this far out.
FURTHEST = 700.0
# A transformed probe is kept this near the origin, where its inverse still has some digits.
_PROBE_REACH = 12.0


class Prior:
    """The prior in the coordinates that the sampler moves in.

    Each latent variable has an unconstrained real input in ``free``. A discrete variable is the
    nearest integer to its input, so that one set of moves serves both kinds.
    """

    def __init__(self, model: ModelGraph) -> None:
        self._model, source = model, model.source
        self._irregular = [rv for rv in model.latents if not self.is_regular(rv)]
        self._evidence = [*source.observed_RVs, *source.potentials]
        self.is_reference = not (self._irregular or self._evidence)
        # A transform that changes the dimension may leave a constant out of its Jacobian.
        self.is_normalised = self.is_reference and not any(
            rv.owner.op.ndim_supp and source.rvs_to_transforms[rv] for rv in model.latents
        )
        self.layout = Layout({rv.name: static_shape(self.forward(rv, rv)) for rv in model.latents})
        self.free = inputs_for(self.layout)
        self._free_sampler = cache(self._new_free_sampler)
        self.values: dict[Variable, Variable] = {}
        """What stands for each of PyMC's value variables."""
        self._in_range: dict[int, Variable] = {}
        for position, (rv, value) in enumerate(zip(model.latents, self.free, strict=True)):
            if is_discrete(rv):
                # A proposal out of range must be rejected, not used as an index.
                nearest = pt.floor(value + 0.5)
                value = pt.clip(nearest, *model.bounds[model.parameters[position]])
                self._in_range[position] = pt.eq(value, nearest)
                value = value.astype("int64")
            self.values[source.rvs_to_values[rv]] = value

    @cached_property
    def constrained(self) -> dict[Variable, Variable]:
        """Each of the model's ``parameters``, as a function of ``free``."""
        graphs = self._model.source.replace_rvs_by_values(self._model.latents)
        graphs = self._model.plain([graph.astype("float64") for graph in graphs], self.values)
        return dict(zip(self._model.parameters, graphs, strict=True))

    @cached_property
    def logps(self) -> dict[Variable, Variable]:
        """PyMC's own term for each variable and Potential, in terms of its value variables."""
        variables = [*self._model.latents, *self._evidence]
        return dict(zip(variables, self._model.source.logp(variables, sum=False), strict=True))

    @cached_property
    def terms(self) -> tuple[list[Variable], list[Variable]]:
        """The terms of the log reference, one per latent variable, and those of the bridge."""
        model = self._model
        terms = model.plain([logp.astype("float64") for logp in self.logps.values()], self.values)
        reference, bridge = terms[: len(model.latents)], terms[len(model.latents) :]
        for position, in_range in self._in_range.items():
            if in_range.ndim > reference[position].ndim:
                in_range = in_range.all(axis=-1)
            reference[position] = pt.switch(in_range, reference[position], -np.inf)
        for rv, stand_in in self._stand_ins.items():
            position = model.latents.index(rv)
            [log_stand_in] = simplify([pm.logp(stand_in, self.free[position])])
            bridge += [reference[position], -log_stand_in]
            reference[position] = log_stand_in
        return reference, bridge

    def parameters(self, free: np.ndarray) -> np.ndarray:
        """The model's parameters at points shaped (point, free coordinate)."""
        return self._model.layout.join(self._constrain(*self.layout.split(free)), free.shape[:1])

    @cached_property
    def _constrain(self) -> Program:
        return compile_batched(dict.fromkeys(self.free, (None,)), list(self.constrained.values()))

    @cached_property
    def probed(self) -> np.ndarray:
        """The points at which programs are verified, shaped (probe, free coordinate)."""
        model, parts = self._model, []
        for rv in model.latents:
            drawn = np.nan_to_num(model.probes.evaluate(self.forward(rv, rv)))
            furthest = np.inf if model.source.rvs_to_transforms[rv] is None else _PROBE_REACH
            parts.append(drawn.clip(-furthest, furthest))
        return self.layout.join(parts, (len(model.probes),))

    @cached_property
    def at_probes(self) -> Points:
        """What PyMC's variables, and its value variables, are at ``probed``."""
        model, probes = self._model, self._model.probes
        given = dict(zip(self.values, self.layout.split(self.probed), strict=True))
        graphs = model.source.replace_rvs_by_values(model.latents)
        latents = [probes.evaluate(graph, given) for graph in graphs]
        return {**given, **probes.at(model.layout.join(latents, (len(probes),)))}

    def verify(self, ours: np.ndarray, weight: np.ndarray | None = None) -> None:
        """Refuse a log density at ``probed`` that is not PyMC's.

        With a ``weight`` for each of a probe's rows, it includes their likelihood. A chain's
        program may be finite further out than PyMC's graph is, which is no fault.
        """
        model, subject = self._model, "the prior"
        total = pt.add(*(logp.sum() for logp in self.logps.values()))
        if weight is not None:
            total += (weight * pt.add(*model.logps.values())[model.probes.arms]).sum()
            total, subject = pt.switch(pt.isinf(total), np.nan, total), "the posterior"
        if case := model.probes.disagreement(total, ours, self.at_probes, LOG_DENSITY_ERROR):
            raise misread(subject, f"a log density of {case}")

    def draw_free(self, rng: np.random.Generator, n: int, /, **given: np.ndarray) -> np.ndarray:
        """Draws from the reference, shaped (n, free coordinate).

        Some variables, with all their parents, may be ``given`` a free value for each draw.
        """
        draws = self.layout.join(self._free_sampler(*given)(rng, n, *given.values()), (n,))
        for rv in filter(is_discrete, self._model.latents):
            block = draws[:, self.layout.slices[rv.name]]
            block += rng.uniform(-_HALF_CELL, _HALF_CELL, block.shape)
        return np.nan_to_num(draws, posinf=FURTHEST, neginf=-FURTHEST)

    def draw_parameters(self, rng: np.random.Generator, n: int) -> np.ndarray:
        """Draws from the reference, shaped (n, parameter), that move smoothly with the prior."""
        return self._model.layout.join(self._parameter_sampler(rng, n), (n,))

    def draw_rare(self, rng: np.random.Generator, n: int) -> tuple[np.ndarray, np.ndarray]:
        """Free draws in which no discrete value or part of a mixture is rare, and log weights."""
        graphs = with_rare_values_raised(self._draw_graphs(self._stand_ins)[1])
        *free, log_weights = ForwardSampler([], graphs)(rng, n)
        draws = self.layout.join(free, (n,))
        return np.nan_to_num(draws, posinf=FURTHEST, neginf=-FURTHEST), log_weights

    def _new_free_sampler(self, *given: str) -> ForwardSampler:
        inputs = [own for name in given for own in self.free if own.name == name]
        return ForwardSampler(inputs, self._draw_graphs(self._stand_ins, given)[1])

    @cached_property
    def _parameter_sampler(self) -> ForwardSampler:
        with working_on("The prior"):
            sampler = ForwardSampler([], self._draw_graphs(self._stand_ins)[0], by_quantile=True)
        draws = sampler(np.random.default_rng(0), DRAWS)
        verify_prior_draws(self._model, self._model.layout.join(draws, (DRAWS,)))
        return sampler

    def _draw_graphs(
        self, stand_ins: dict[Variable, Variable], given: Container[str] = ()
    ) -> tuple[list[Variable], ...]:
        """Random graphs of every latent variable, constrained and free."""
        model = self._model
        drawn: dict[Variable, Variable] = {}
        free = []
        for rv, parameter, own in zip(model.latents, model.parameters, self.free, strict=True):
            if rv.name in given:
                drawn[rv] = self.constrained[parameter].astype(rv.dtype)
                free.append(own)
            elif rv in stand_ins:
                free += simplify([stand_ins[rv]])
                value = self._backward(rv, stand_ins[rv])
                [drawn[rv]] = model.plain([value], drawn | {stand_ins[rv]: free[-1]})
            else:
                value = model.drawn_afresh(rv) if can_draw(rv) else support_point(rv)
                if isinstance(model.source.rvs_to_transforms[rv], LogTransform):
                    # A scale of exactly zero or infinity would leave its children undefined.
                    value = pt.clip(value, np.exp(-FURTHEST), np.exp(FURTHEST))
                [drawn[rv]] = model.plain([value], drawn)
                free += model.plain([self.forward(rv, rv)], drawn)
        return list(drawn.values()), free

    @cached_property
    def _stand_ins(self) -> dict[Variable, Variable]:
        """For each irregular variable, a heavy-tailed distribution at about the right scale."""
        if not self._irregular:
            return {}
        pilot = ForwardSampler([], self._draw_graphs({})[1])(np.random.default_rng(0), _PILOT_DRAWS)
        stand_ins = {}
        for rv in self._irregular:
            if is_discrete(rv):
                raise ModelError(f"The prior of {rv.name!r} cannot be drawn. Give it random=.")
            draws = np.ma.masked_invalid(pilot[self._model.latents.index(rv)])
            centre = np.ma.median(draws, axis=0)
            spread = np.ma.filled(np.ma.median(abs(draws - centre), axis=0), 0.0)
            stand_ins[rv] = pm.StudentT.dist(
                _REFERENCE_NU, np.ma.filled(centre, 0.0), sigma=2 * np.where(spread, spread, 2.0)
            )
        return stand_ins

    def is_regular(self, rv: Variable) -> bool:
        """Whether the variable can be drawn in bulk, from the density that PyMC would sample."""
        [draw] = self._model.plain([self._model.drawn_afresh(rv)])
        if not is_discrete(rv) and any(isinstance(node.op, Scan) for node in toposort([draw])):
            return False
        source = self._model.source
        return can_draw(rv) and (
            source.rvs_to_transforms[rv] is None or has_default_transform(source, rv)
        )

    def forward(self, rv: Variable, value: Variable) -> Variable:
        transform = self._model.source.rvs_to_transforms[rv]
        return value if transform is None else transform.forward(value, *rv.owner.inputs)

    def _backward(self, rv: Variable, free: Variable) -> Variable:
        transform = self._model.source.rvs_to_transforms[rv]
        return free if transform is None else transform.backward(free, *rv.owner.inputs)
