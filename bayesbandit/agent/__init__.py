"""The settings of a bandit, its log and posterior in step, and frozen views of those."""
