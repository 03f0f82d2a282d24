"""A likelihood for rows that say whether they were censored, as survival data do."""

import pymc as pm
import pytensor.tensor as pt
from pymc.logprob.basic import logccdf
from pytensor.graph import Variable

_NAME = "CensoredByStatus"


def censored_by_status(uncensored: Variable, side: Variable) -> Variable:
    """The true value is at most the row's where ``side`` is -1, and at least it where that is 1."""
    rv = pm.CustomDist.dist(
        uncensored, side, dist=_draw, logp=_logp, class_name=_NAME, size=uncensored.shape
    )
    type(rv.owner.op).why_not_drawn = (
        "The data say which rows were censored, but not when a new one would be. For a world, "
        "write it with pm.Censored, and the time that a row is watched as a context."
    )
    return rv


def is_censored_by_status(rv: Variable) -> bool:
    return type(rv.owner.op).__name__ == _NAME


def _draw(uncensored: Variable, side: Variable, size: Variable) -> Variable:
    return uncensored.copy()


def _logp(value: Variable, uncensored: Variable, side: Variable) -> Variable:
    below = pm.logcdf(uncensored, value, warn_rvs=False)
    least = value if "float" in uncensored.dtype else value - 1
    above = logccdf(uncensored, least, warn_rvs=False)
    exact = pm.logp(uncensored, value, warn_rvs=False)
    return pt.switch(side < 0, below, pt.switch(side > 0, above, exact))
