"""How often honest totals are refused for holding sums, and how often a sum is missed."""

from common import data_file, show  # isort: skip

import numpy as np
import pandas as pd

from bayesbandit.errors import DataError
from bayesbandit.log.reading import Sheet
from bayesbandit.log.sums import refuse_sums

N_TABLES = 1000
DAYS = ["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"]
AMOUNTS = ["clicks", "impressions"]
rng = np.random.default_rng(0)


def is_refused(table, are_arms_known):
    columns = {name: table[name].to_numpy(float) for name in AMOUNTS if name in table}
    try:
        refuse_sums(Sheet(table), "arm", columns, "", are_arms_known, "impressions" in table)
    except DataError:
        return True
    return False


def daily(traffic):
    """One to seven days, named by words, since numbers and dates are never taken for marks."""
    views = traffic(rng.integers(1, 8), rng.integers(2, 6))
    levels = {"day": DAYS[: len(views)], "arm": list("ABCDE")[: views.shape[1]]}
    table = pd.MultiIndex.from_product(levels.values(), names=list(levels)).to_frame(index=False)
    return table.assign(impressions=views.ravel(), clicks=rng.binomial(views.ravel(), 0.05))


def adaptive(visitors):
    return lambda days, arms: rng.multinomial(visitors, rng.dirichlet(np.ones(arms)), days)


TRAFFIC = {
    "equal split, 1,000 each": lambda days, arms: np.full((days, arms), 1000),
    "equal split, 20 each": lambda days, arms: np.full((days, arms), 20),
    "uneven split of 2,000": adaptive(2000),
    "uneven split of 50": adaptive(50),
    "exactly half on one arm": lambda days, arms: np.tile(
        [500 * (arms - 1)] + [500] * (arms - 1), (days, 1)
    ),
    "doubling each day": lambda days, arms: np.outer(
        100 * 2 ** np.arange(days), np.ones(arms, int)
    ),
}

upworthy = pd.read_csv(data_file("upworthy.csv"))
upworthy["arm"] = [chr(ord("A") + arm) for arm in upworthy["arm"]]
print("The whole Upworthy archive is refused:", is_refused(upworthy, False))
kinds = {"Upworthy": [test for _, test in upworthy.groupby("test_id")]}
kinds |= {name: [daily(traffic) for _ in range(N_TABLES)] for name, traffic in TRAFFIC.items()}
rows = []
for name, tables in kinds.items():
    summed = [pd.concat([t, t[AMOUNTS].sum().to_frame().T.assign(arm="All")]) for t in tables]
    rows.append(
        {
            "tables": name,
            "number": len(tables),
            "refused by update_from": sum(is_refused(table, True) for table in tables),
            "refused by advise": sum(is_refused(table, False) for table in tables),
            "a total is missed": sum(not is_refused(table, False) for table in summed),
        }
    )
show("Rows of sums", rows)


def rounds(mean):
    n = rng.integers(5, 100)
    labels = {"day": np.sort(rng.choice(DAYS, n)), "arm": rng.choice(list("ABC"), n)}
    return pd.DataFrame(labels | {"clicks": rng.poisson(mean * rng.exponential(size=n))})


for mean in (1, 30):
    refused = sum(is_refused(rounds(mean), False) for _ in range(N_TABLES))
    print(f"Of {N_TABLES} logs of 5 to 99 rounds, counts near {mean}, advise refuses {refused}")
