"""A catalogue of bandit models, to use as they are or to copy and edit.

Each is a plain function that takes the arms (their labels, or how many) and returns a PyMC model.
A contextual model also has an attribute ``contexts``: a function ``(rng, n)`` that draws ``n``
contexts, which simulations use unless they are given others. One with several outcomes names them
in an attribute ``outcomes``.
"""

from .conjugate import (
    beta_bernoulli,
    beta_binomial,
    beta_geometric,
    beta_negative_binomial,
    dirichlet_categorical,
    gamma_exponential,
    gamma_poisson,
    gaussian,
    normal_inverse_gamma,
)
from .contextual import linear, logistic, segmented
from .drifting import drifting_gaussian, drifting_rates
from .outcomes import (
    bought_then_spent,
    delayed_conversion,
    dirichlet_multinomial,
    efficacy_toxicity,
)
from .pooled import gaussian_process, hierarchical, hierarchical_gaussian
from .robust import hurdle_revenue, overdispersed_counts, student_t
from .sparse import mixture_prior, spike_and_slab

__all__ = [
    "beta_bernoulli",
    "beta_binomial",
    "beta_geometric",
    "beta_negative_binomial",
    "bought_then_spent",
    "delayed_conversion",
    "dirichlet_categorical",
    "dirichlet_multinomial",
    "drifting_gaussian",
    "drifting_rates",
    "efficacy_toxicity",
    "gamma_exponential",
    "gamma_poisson",
    "gaussian",
    "gaussian_process",
    "hierarchical",
    "hierarchical_gaussian",
    "hurdle_revenue",
    "linear",
    "logistic",
    "mixture_prior",
    "normal_inverse_gamma",
    "overdispersed_counts",
    "segmented",
    "spike_and_slab",
    "student_t",
]
