"""The log posterior and its gradient, for samplers."""
