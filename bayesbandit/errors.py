"""The kinds of refusal. Each is a ``ValueError``, and leaves the bandit as it was."""


class ModelError(ValueError):
    """A model breaks the contract, or does not suit what was asked of it."""


class DataError(ValueError):
    """An arm, reward, context, table or file cannot be used.

    Parameters
    ----------
    problem : str
        The cause and its remedy.
    row : int, optional
        Where the cause lies in one row of a table, its position, counted from 0.
    """

    def __init__(self, problem: str, row: int | None = None) -> None:
        super().__init__(problem if row is None else f"Row {row}: {problem}")
        self.problem = problem
        self.row = row


class InferenceError(ValueError):
    """The sampler cannot represent the posterior, even at its greatest effort."""


class UndeclaredContextError(ModelError):
    """The reward depends on a ``pm.Data``, and nobody has said whether that is a context."""
