"""Logs with ids: a million rows beside pandas, and one amendment beside one update."""

import copy
import tempfile
from functools import partial
from pathlib import Path

from common import Problem, bb, cpu_seconds, np, pd, run, show

N_ROWS, N_TRIES = 1_000_000, 3


def least(make):
    """The best of a few tries at the work that ``make`` prepares."""
    return min(cpu_seconds(make()) for _ in range(N_TRIES))


def exports():
    rng, model, rows = np.random.default_rng(0), bb.models.beta_bernoulli(["A", "B", "C"]), []
    kinds = {
        "counting": np.arange(N_ROWS),
        "64-bit": (numbers := rng.integers(2**63, size=N_ROWS)),
        "text": [f"user-{number:016x}" for number in numbers.tolist()],
    }
    with tempfile.TemporaryDirectory() as folder:
        first, again, shuffled = (Path(folder) / f"{name}.csv" for name in "abc")
        for kind, ids in kinds.items():
            log = pd.DataFrame({"id": ids, "arm": rng.choice(list("ABC"), N_ROWS), "reward": 0})
            log.to_csv(first, index=False)
            log["reward"] = 1 * (rng.random(N_ROWS) < 0.01)
            log.to_csv(again, index=False)
            log.sample(frac=1, random_state=0).to_csv(shuffled, index=False)

            def load(path, after=None, is_copy=False):
                bandit = bb.Bandit(model)
                if after:
                    bandit.update_from(after, id="id")
                return partial(
                    (copy.copy(bandit) if is_copy else bandit).update_from, path, id="id"
                )

            pandas = least(lambda: partial(pd.read_csv, first))
            cases = {
                "first": (first,),
                "1% changed": (again, first),
                "and shuffled": (shuffled, first),
                "1% changed, in a copy": (again, first, True),
            }
            ratios = {name: least(partial(load, *case)) / pandas for name, case in cases.items()}
            rows.append({"ids": kind, "read_csv, s": pandas} | ratios)
    show("A million rows with ids, in multiples of pandas.read_csv", rows)


def amendments():
    rows = []
    for name, n_rows in [("beta_bernoulli", 100_000), ("hierarchical", 2000), ("logistic", 2000)]:
        world = Problem(name, n_rows + 100, 0)
        bandit, arms = world.bandit(), np.arange(n_rows + 100) % len(world.rewards[0])
        rewards = np.array(world.rewards)[np.arange(len(arms)), arms]
        log = pd.DataFrame({"id": range(len(arms)), "arm": arms, "reward": rewards})
        context = world.context_names and {"x": [f"x{i}" for i in range(world.x.shape[1])]}
        if context:
            log[context["x"]] = world.x
        bandit.update_from(log[:n_rows], id="id", context=context)

        def play(ids, rewards, bandit=bandit, world=world, arms=arms):
            for i in ids:
                bandit.update(arms[i], rewards[i], world.contexts[i], id=i)
                bandit.choose(world.contexts[i])

        play([0, n_rows], 1 - rewards)
        new = cpu_seconds(partial(play, range(n_rows + 1, n_rows + 100), 1 - rewards)) / 99
        amended = cpu_seconds(partial(play, range(1, 100), 1 - rewards)) / 99
        times = {"new row, ms": 1e3 * new, "amended row, ms": 1e3 * amended, "ratio": amended / new}
        rows.append({"model": name, "rows": n_rows} | times)
    show("One update with an id, and a choice", rows)


run(exports, amendments)
