"""Sequential Monte Carlo (SMC) with MCMC moves.

From the bottom up: ``metric`` and ``proposals`` fit distributions to particles, and ``kernels``
moves particles with them. ``smc`` makes one tuned step of these, ``tempering`` a path of steps, and
``sampler`` a fit. ``particles`` carries populations from round to round, and ``chains`` draws from
them for a look.
"""
