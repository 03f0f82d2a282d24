"""Tools for PyTensor graphs that know nothing of bandits."""
