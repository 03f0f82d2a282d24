"""Refusals that several steps of reading a model share."""

from collections.abc import Iterator
from contextlib import contextmanager

from bayesbandit.errors import ModelError
from bayesbandit.graph.nodes import PYTENSOR_LOCK
from bayesbandit.schema.names import VALUE


@contextmanager
def working_on(subject: str) -> Iterator[None]:
    """Keep other threads out of PyTensor, and turn whatever it or PyMC raises into a refusal."""
    try:
        with PYTENSOR_LOCK:
            yield
    except (ModelError, MemoryError, Warning):
        raise
    except Exception as error:
        cause = next(iter(str(error).strip().splitlines()), "")
        raise ModelError(
            f"{subject} cannot be evaluated ({type(error).__name__}: {cause}). Check that its "
            "parameters are valid, and that its shapes fit its dims; model.debug() helps."
        ) from error


def misread(subject: str, case: str) -> ModelError:
    """For a model on which our evaluation and PyMC's differ."""
    return ModelError(
        f"bayesbandit cannot follow {subject}: it finds {case}. Write that part with other "
        "operations, and please report the model."
    )


def ask_for_value(outcome: str, obstacle: str) -> ModelError:
    return ModelError(
        f"The {outcome} {obstacle}. Say what an arm is worth with "
        f"pm.Deterministic({VALUE!r}, ..., dims='arm')."
    )
