"""What an arm is worth: what the model says, or else the mean of its outcome."""

from typing import TYPE_CHECKING, NamedTuple

from pytensor.graph import Variable, ancestors

from bayesbandit.model.distributions.families import family_name, is_discrete
from bayesbandit.model.distributions.means import Mean, NoMeanError
from bayesbandit.model.reading.refusals import ask_for_value
from bayesbandit.schema.names import VALUE

if TYPE_CHECKING:
    from bayesbandit.model.reading.model_graph import ModelGraph


class Worth(NamedTuple):
    """Plain-form graphs with an element for each arm.

    Attributes
    ----------
    mean : Variable or None
        The outcome's mean, if it has one.
    written : Variable or None
        The value as the model or PyMC wrote it, or None where the formula is ours.
    """

    value: Variable
    mean: Variable | None
    written: Variable | None


def read_worth(model: "ModelGraph") -> Worth:
    mean, obstacle = None, None
    try:
        if not model.has_scalar_outcome:
            raise NoMeanError("has several numbers, which could be traded off in any way")
        found = Mean(model.with_inputs(model.outcome))
        if not all(_exceeds_one(model, index) for index in model.plain(found.tail_indices)):
            raise NoMeanError(
                f"is {family_name(model.outcome)} with tails that can be too heavy for a mean"
            )
        [mean] = model.plain([found.graph.astype("float64")])
        if found.is_ambiguous:
            obstacle = "is a category, whose number need not be its worth"
    except NoMeanError as error:
        obstacle = str(error)

    if (written := model.source.named_vars.get(VALUE)) is not None:
        return Worth(model.plain([written.astype("float64")])[0], mean, written)
    if obstacle:
        raise ask_for_value("round" if model.outcomes[1:] else model.outcome.name, obstacle)
    return Worth(mean, mean, found.graph if found.is_from_pymc else None)


def _exceeds_one(model: "ModelGraph", variable: Variable) -> bool:
    low, high = model.bounds[variable]
    if low != 1:
        return low > 1
    # A continuous parameter, as in 1 + Exponential, reaches its bound with probability zero.
    reached = set(ancestors([variable]))
    pairs = zip(model.parameters, model.latents, strict=True)
    is_smooth = not any(v.dtype != "float64" for v in reached if v.owner)
    return high > 1 and is_smooth and any(v in reached and not is_discrete(rv) for v, rv in pairs)
