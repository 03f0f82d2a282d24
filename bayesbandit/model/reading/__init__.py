"""From a PyMC model to checked graphs of one round."""
