"""The names by which a model marks its parts, and those that a history keeps for itself."""

DEFAULT_OUTCOME = "reward"
"""What is drawn and seen each round."""

VALUE = "expected_reward"
"""What an arm is worth, where that is not the mean of the outcome."""

RESERVED = ("arm", "repeats", "period", "id", "propensity")
"""The columns that a history has beside those of the outcomes and the contexts."""

TOTALS = ("trials", "mean", "sd")
"""Those that totals add to it."""
