"""A problem given back: as a PyMC model, as formulas and as named draws."""
