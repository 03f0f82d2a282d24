"""Several outcomes: the cost of a round, and Hillstrom's e-mails from the file to a choice."""

from common import cpu_seconds, data_file, run, show  # isort: skip

from functools import partial

import numpy as np
import nutpie
import pandas as pd
import pymc as pm

import bayesbandit as bb

EMAILS = ["Mens E-Mail", "No E-Mail", "Womens E-Mail"]
ZIP_CODES = ["Rural", "Surburban", "Urban"]
COORDS, CELL = {"arm": EMAILS, "zip": ZIP_CODES}, ("zip", "arm")
N_ROUNDS = 2000


def priors(is_conjugate):
    """Visits, purchases after a visit, and the log of what is spent, by zip code and e-mail."""
    visits = pm.Beta("visit_rate", 1, 1, dims=CELL)
    purchases = pm.Beta("purchase_rate", 1, 1, dims=CELL)
    if is_conjugate:
        spread = pm.math.sqrt(pm.InverseGamma("variance", 5, 2, dims=CELL))
        mu = pm.Normal("mu", 4, 2 * spread, dims=CELL)
    else:
        spread = pm.HalfNormal("spread", 0.5) * np.ones((3, 3))
        mu = pm.Normal("mu", 4, 1, dims=CELL)
    return visits, purchases, mu, spread, visits * purchases * pm.math.exp(mu + spread**2 / 2)


def our_summary(path, is_conjugate):
    with pm.Model(coords=COORDS) as model:
        zip_code = pm.Data("zip_code", np.array(0))
        visits, purchases, mu, spread, revenue = (v[zip_code] for v in priors(is_conjugate))
        visit = pm.Bernoulli("visit", visits, dims="arm")
        conversion = pm.Bernoulli("conversion", visit * purchases, dims="arm")
        pm.HurdleLogNormal("spend", conversion, mu, spread, dims="arm", default_transform=None)
        pm.Deterministic("expected_reward", revenue, dims="arm")
    outcomes = ["visit", "conversion", "spend"]
    bandit = bb.Bandit(model, context=["zip_code"], outcomes=outcomes, random_seed=0)
    bandit.update_from(path, arm="email")
    return bandit.inference, bandit.summary(by="zip_code")


def nutpie_revenues(path, is_conjugate, draws=1000):
    """Shaped (chain, draw, zip, arm). Counts by cell, and only the buyers' rows, make it quick."""
    table = pd.read_csv(path)
    cells, buyers = table.groupby(["zip_code", "email"]), table[table["conversion"] == 1]
    sent = cells.size().unstack().to_numpy()
    visited, bought = (cells[name].sum().unstack().to_numpy() for name in ("visit", "conversion"))
    cell = np.searchsorted(ZIP_CODES, buyers["zip_code"]), np.searchsorted(EMAILS, buyers["email"])
    with pm.Model(coords=COORDS) as model:
        visits, purchases, mu, spread, revenue = priors(is_conjugate)
        pm.Binomial("visited", sent, visits, observed=visited)
        pm.Binomial("bought", visited, purchases, observed=bought)
        pm.LogNormal("spend", mu[cell], spread[cell], observed=buyers["spend"])
        pm.Deterministic("revenue", revenue, dims=CELL)
    compiled = nutpie.compile_pymc_model(model)
    fit = nutpie.sample(compiled, draws=draws, chains=4, cores=1, seed=0, progress_bar=False)
    return fit.posterior["revenue"]


def hillstrom():
    path, rows = data_file("hillstrom.csv.gz"), []
    for is_conjugate in (True, False):
        ours, theirs = (
            cpu_seconds(partial(fit, path, is_conjugate)) for fit in (our_summary, nutpie_revenues)
        )
        rows.append(
            {
                "conjugate": is_conjugate,
                "ours, s": ours,
                "nutpie, s": theirs,
                "ratio": ours / theirs,
            }
        )
    show("64,000 customers to the best e-mail in each zip code, with compilation", rows)


def rounds():
    cases = {
        "beta_bernoulli": (1, None),
        "segmented": (1, {"segment": 1}),
        "hurdle_revenue": (9.5, None),
        "efficacy_toxicity": ({"response": 1, "harm": 0}, None),
        "bought_then_spent": ({"bought": 0, "spend": 0}, None),
        "dirichlet_multinomial": ([1, 2, 4, 2, 1], None),
    }
    rows = []
    for name, (reward, context) in cases.items():
        known = {"noise": 0.5} if name in ("hurdle_revenue", "bought_then_spent") else {}
        model = getattr(bb.models, name)(10, **known)
        bandit = bb.Bandit(model, context=context and list(context), inference="conjugate")

        def play(bandit=bandit, reward=reward, context=context):
            for _ in range(N_ROUNDS):
                bandit.update(bandit.choose(context), reward, context)

        cost = min(cpu_seconds(play) for _ in range(3)) / N_ROUNDS * 1e6
        rows.append({"model": name, "µs": cost, "ratio": cost / (rows[0]["µs"] if rows else cost)})
    show("A choice and an update, with 10 arms", rows)


if __name__ == "__main__":
    run(rounds, hillstrom)
