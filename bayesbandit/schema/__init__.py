"""A bandit's arms, outcomes and contexts with their labels, and rows of them. No PyTensor."""
