"""Sequential Monte Carlo (SMC) with MCMC moves.

From the bottom up: ``proposals`` fits distributions to particles, and ``kernels`` moves particles
with them. ``smc`` makes one step of these under ``tuning``, and ``sampler`` a path of steps.
``particles`` carries populations from round to round, and ``chains`` draws from them for a look.
"""
