"""A model's formulas, as PyMC prints them."""

from pymc.printing import str_for_dist, str_for_potential_or_deterministic

from bayesbandit.model.bandit_model import BanditModel


def formulas(model: BanditModel) -> tuple[list[str], str, str]:
    """The lines of the prior, the likelihood, and what an arm is worth."""
    source = model.source
    named = {"named_vars": set(source.named_vars.values())}
    prior = [str_for_dist(rv, **named) for rv in model.latents]
    prior += [f"{str_for_dist(rv, **named)}, observed" for rv in source.observed_RVs]
    prior += [
        str_for_potential_or_deterministic(v, dist_name="Potential", **named)
        for v in source.potentials
    ]
    derived = {
        v.name: str_for_potential_or_deterministic(v, **named) for v in source.deterministics
    }
    value = derived.pop("expected_reward", "the mean of reward")
    return prior + list(derived.values()), str_for_dist(model.reward, **named), value
