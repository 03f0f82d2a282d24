"""The names by which a model marks its parts."""

DEFAULT_OUTCOME = "reward"
"""What is drawn and seen each round."""

VALUE = "expected_reward"
"""What an arm is worth, where that is not the mean of the outcome."""
