"""The engine for models with no closed form: sequential Monte Carlo (SMC) with MCMC moves.

From the bottom up: ``metric`` and ``proposals`` fit distributions to particles, ``kernels`` moves
particles with them, ``tuning`` adapts the kernels, and ``mixing`` tells how far they have got.
``smc`` makes one step of these, ``tempering`` a path of steps, and ``sampler`` a fit.
``population`` carries one block from round to round, ``chains`` draws from it for a look, and
``particles`` holds all the blocks.
"""
