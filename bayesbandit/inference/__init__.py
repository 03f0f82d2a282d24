"""Posteriors: one small protocol, the conjugate families, and the MCMC engine."""
