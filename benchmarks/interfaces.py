"""Textbook models through every interface, on a short log and a long one, beside nutpie's fit.

Name some models on the command line, or run them all.
"""

from common import cpu_seconds, show, simulate  # isort: skip

import contextlib
import os
import sys
import tempfile
from pathlib import Path

import gallery
import numpy as np
import nutpie

import bayesbandit as bb
from bayesbandit.cli import main

LONG_LOG, ROUNDS = 20_000, 200


def advise(make, log):
    with tempfile.TemporaryDirectory() as folder, open(os.devnull, "w") as nowhere:
        source, table = Path(folder, "model.py"), Path(folder, "log.csv")
        built = f"gallery.one_round(gallery.{make.__name__}())"
        source.write_text(f"import gallery\ndef model():\n    return {built}\n")
        log.to_csv(table, index=False)
        columns = ",".join(log.filter(like="x_"))
        with contextlib.redirect_stdout(nowhere):
            main(
                [
                    "advise",
                    f"{source}:model",
                    str(table),
                    *[f"--context=x={columns}"] * ("x_0" in log),
                ]
            )


def compare(make, n_rows):
    example, rng = make(), np.random.default_rng(0)
    x, rewards = gallery.rounds_from(example, n_rows + ROUNDS, rng)
    log, model = gallery.log_of(x, rewards, rng)[:n_rows], gallery.one_round(example)
    compiled = nutpie.compile_pymc_model(gallery.by_hand(example, log, x[0]))

    def contexts(rows):
        return {"x": x[rows]} if example.n_features else None

    def play():
        for t in range(n_rows, len(x)):
            bandit.update(arm := bandit.choose(contexts(t)), rewards[t, arm], contexts(t))

    bandit = bb.Bandit(model, context=list(contexts(0) or ()), random_seed=0)
    study = {"horizon": ROUNDS, "replications": 20, "contexts": contexts(slice(None))}
    jobs = {
        "nutpie": lambda: nutpie.sample(compiled, chains=4, cores=1, seed=0, progress_bar=False),
        "load": lambda: bandit.update_from(log.assign(propensity=1 / example.n_arms)),
        "summary": bandit.summary,
        "assign": lambda: bandit.assign(ROUNDS, contexts(slice(ROUNDS))),
        "diagnose": bandit.diagnose,
        "verdict": bandit.verdict,
        "evaluate": lambda: bb.evaluate(bandit, {"first": 0}, reward="reward"),
        "advise": lambda: advise(make, log),
        "simulate": lambda: simulate(bandit, bandit, **study),
        "rounds": play,
    }
    return {"model": make.__name__, "rows": n_rows} | {k: cpu_seconds(v) for k, v in jobs.items()}


if __name__ == "__main__":
    chosen = [make for make in gallery.TEXTBOOK if make.__name__ in sys.argv or not sys.argv[1:]]
    rows = [compare(make, n) for make in chosen for n in (make().n_rows, LONG_LOG)]
    show(f"CPU seconds. A study has 20 replications of {ROUNDS} rounds", rows)
