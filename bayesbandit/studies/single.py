"""One run in a simulated world, kept round by round."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import pymc as pm

from bayesbandit.arguments import whole_number
from bayesbandit.bandit.live import Bandit
from bayesbandit.log.record import Log
from bayesbandit.progress import progress_bar
from bayesbandit.randomness import RandomSeed, root_seed
from bayesbandit.studies.planning import Request, plan
from bayesbandit.studies.recording import Round
from bayesbandit.studies.schedule import MAX_HORIZON, Schedule
from bayesbandit.studies.sources import ContextSource
from bayesbandit.studies.sweep import Side


class Played(NamedTuple):
    """``rounds`` suits ``update_from``. ``true_values`` are the arms' in the last round."""

    rounds: pd.DataFrame
    regret: float
    true_values: np.ndarray


def play(
    bandit: Bandit,
    world: pm.Model | Bandit,
    *,
    horizon: int,
    contexts: ContextSource | None = None,
    random_seed: RandomSeed = None,
    progressbar: bool = True,
) -> Played:
    """One replication of ``simulate``, with its log. The bandit is left untouched."""
    schedule = Schedule(whole_number("horizon", horizon, 1, MAX_HORIZON))
    sides = Side("world", world), Side("agent", bandit)
    [trial], _ = plan(*sides, Request(schedule, root_seed(random_seed), contexts=contexts))
    log, true_values = Log(trial.agent.problem, 1.0), np.empty(len(bandit.arms))
    with progress_bar("Playing", horizon, progressbar) as advance:

        def note(this: Round) -> None:
            log.stage_one(this.arms[0, 0], this.rows.outcomes[0, 0], 1, this.contexts)
            log.end, true_values[:] = (this.t, this.t), this.truth[0]
            advance(1)

        regret = trial.watch(range(1), note)["regret"]
    return Played(log.to_frame(), float(regret[0, 0, -1]), true_values)
