"""Read a PyMC model. No other package touches PyTensor graphs or PyMC internals."""
