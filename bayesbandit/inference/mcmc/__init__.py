"""The engine for models with no closed form: sequential Monte Carlo with MCMC moves.

A weighted population stands for the posterior, and each observation reweights it. When the weights
grow uneven it is resampled, and moved until it has forgotten its ancestors (Chopin's iterated batch
importance sampling). A step too large for that is tempered. Moves get rarer as data grow, so the
cost of a round stays level.

From the bottom up: ``geometry`` and ``kernel_density`` fit proposals, ``moves`` uses them,
``rejuvenation`` decides how many moves are enough, ``tempering`` brings in new terms,
``population`` carries one block from round to round, and ``particles`` holds all the blocks.
"""
