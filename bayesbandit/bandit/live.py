"""The live loop: choose an arm, hear its reward, and look at what has been learned."""

import logging
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from bayesbandit.agent.assignment import assignments, traffic_split
from bayesbandit.agent.learner import Learner, View
from bayesbandit.agent.settings import Agent
from bayesbandit.analysis.datasets import build_tree, draw_from, replay
from bayesbandit.analysis.diagnosis import Checks, Diagnosis, diagnosed
from bayesbandit.analysis.population import audience
from bayesbandit.analysis.standing import Standing
from bayesbandit.analysis.summary import summarize
from bayesbandit.analysis.verdict import Verdict, decide
from bayesbandit.analysis.wording import describe, titled_facts
from bayesbandit.bandit import saving
from bayesbandit.bandit.saving import Resume
from bayesbandit.errors import DataError, number_in, whole_number
from bayesbandit.inference.posterior import Posterior
from bayesbandit.log import saved
from bayesbandit.log.changes import enter
from bayesbandit.log.reading import MAX_ROWS, Table, read_table
from bayesbandit.log.record import Log
from bayesbandit.log.sums import refuse_sums
from bayesbandit.log.tables import Batch, Named, Naming, id_of, read_batch
from bayesbandit.log.totals import MOST_ROUNDS
from bayesbandit.model.export import observed_model
from bayesbandit.model.problem import is_minimized, minimized, read_model
from bayesbandit.model.unrolling import unrolled_model
from bayesbandit.output import locked, spinner
from bayesbandit.policies import Policy, Thompson
from bayesbandit.policies.base import choose_slate
from bayesbandit.policies.slates import NO_ARM, Slate, as_slate
from bayesbandit.randomness import RandomSeed, derived_seed, generator, root_seed
from bayesbandit.schema.clock import Clock, Duration, Time, time_of
from bayesbandit.schema.contexts import Context
from bayesbandit.schema.rows import Rows, columns_of
from bayesbandit.theory.entropy import entropy_of

_log = logging.getLogger("bayesbandit")


class Bandit:
    """A bandit whose beliefs are a PyMC model.

    Parameters
    ----------
    model : pymc.Model
        One round: a coordinate ``arm``, priors, and an unobserved ``reward`` with ``dims="arm"``.
        It is copied, so changing it later has no effect.
    policy : Policy, default Thompson()
    context : list of str, optional
        The names of the ``pm.Data`` that each call supplies. All others are fixed.
    outcomes : list of str, optional
        The variables that are drawn each round, in place of ``reward``.
    inference : {"auto", "conjugate", "quadrature", "mcmc", "laplace"}
    discount : float in (0, 1]
        Each period raises the likelihood of all earlier data to this power. Without times, each
        call of ``update`` or ``update_from`` is a period.
    period : str or timedelta, default "1D"
        The length of the periods that timestamps are cut into.
    random_seed : int or numpy.random.Generator, optional
        With one, every copy and load continues the same sequence of choices. Leave it out in a
        live experiment, where each must choose independently.

    Examples
    --------
    >>> with pm.Model(coords={"arm": ["A", "B"]}) as model:
    ...     reward = pm.Bernoulli("reward", pm.Beta("p", 1, 1, dims="arm"), dims="arm")
    >>> bandit = Bandit(model, random_seed=1)
    >>> bandit.update(bandit.choose(), 1)
    """

    def __init__(
        self,
        model: pm.Model,
        policy: Policy = Thompson(),  # noqa: B008
        *,
        context: Sequence[str] | None = None,
        outcomes: Sequence[str] | None = None,
        inference: str = "auto",
        discount: float = 1.0,
        period: Duration = "1D",
        random_seed: RandomSeed = None,
    ) -> None:
        problem = read_model(model, context, outcomes=outcomes)
        agent = Agent.create(problem, policy, inference, discount)
        resume = Resume(root_seed(random_seed), random_seed is not None)
        self.__setstate__((agent, Log(problem, agent.discount, Clock.of(period)), resume))

    def __getstate__(self) -> tuple[Agent, Log, Resume]:
        with self._lock:
            random_state = self._rng.bit_generator.state
            resume = Resume(self._seed, self._is_seeded, random_state, self._learner.states)
            return self._agent, self._log.copy(), resume

    def __setstate__(self, state: tuple[Agent, Log, Resume]) -> None:
        agent, log, resume = state
        self._agent, self._problem, self._log = agent, agent.problem, log
        self._seed, self._is_seeded = resume.seed, resume.is_seeded
        self._rng = generator(resume.seed, "live", log.end[1])
        self._rng.bit_generator.state = resume.random_state or self._rng.bit_generator.state
        self._learner = Learner(agent, log, self._rng, resume.states)
        self._part_ways(continues=resume.random_state is not None)
        _fork_hooks.add(weakref.WeakMethod(self._part_ways, _fork_hooks.discard))

    def _part_ways(self, continues: bool = True) -> None:
        """From the bandit that this one was copied, loaded or forked from."""
        self._lock = threading.RLock()
        self._view: View | None = None
        self._log.provenance = self._log.provenance.branched(self._log.moment)
        if not self._is_seeded:
            self._rng.bit_generator.state = np.random.PCG64().state
        if (posterior := self._learner.posterior) and not (self._is_seeded and continues):
            posterior.state = posterior.engine.decorrelated(posterior.state)

    @property
    def arms(self) -> list[Hashable]:
        """The arms' labels."""
        return list(self._problem.arms.labels)

    @property
    def retired(self) -> list[Hashable]:
        """The labels of the arms that have been retired."""
        return list(self._log.retired)

    @property
    def inference(self) -> str:
        """How the posterior is computed: "conjugate", "quadrature", "mcmc" or "laplace"."""
        return self._agent.engine.inference

    @property
    def policy(self) -> Policy:
        return self._agent.policy

    @property
    def history(self) -> pd.DataFrame:
        """Every row so far, in order, as a table that ``update_from`` takes."""
        with self._lock:
            return self._log.to_frame()

    def choose(
        self,
        context: Context | None = None,
        *,
        available: Iterable[Hashable] | None = None,
        slate: int | Slate | None = None,
    ) -> Any:
        """The label of the arm to play next.

        Parameters
        ----------
        context : dict, Series or DataFrame, optional
            The round's contexts.
        available : list of labels, optional
            The arms to choose among. By default, all that are not retired.
        slate : int, Cascade or Slate, optional
            Choose a list of arms.
        """
        labels, contexts = self._problem.arms.labels, self._problem.contexts.for_value(context)
        with self._lock:
            mask = None if available is None and not self._log.retired else self._allowed(available)
            now = self._learner.situation.set(contexts, mask)
            if slate is None:
                return labels[self._agent.rule.choose(now).item()]
            [arms] = choose_slate(self._agent.rule, now, as_slate(slate))
            return [labels[arm] for arm in arms if arm != NO_ARM]

    def draw(self, context: Context | None = None) -> xr.Dataset:
        """One fresh joint draw of the model's variables and of ``expected_reward``.

        It is what Thompson sampling acts on, for a solver of your own. Retired arms are in it.
        """
        contexts = self._problem.contexts.for_value(context)
        with self._lock:
            return draw_from(self._learner.posterior_to_draw_from(), contexts)

    @spinner("Assigning")
    def assign(
        self, n: int, context: Context | None = None, *, available: Iterable[Hashable] | None = None
    ) -> pd.DataFrame:
        """``n`` independent choices, each with the ``propensity`` with which its ``arm`` was drawn.

        Parameters
        ----------
        n : int
        context : dict, Series or DataFrame, optional
            One for all, or a table of ``n``, whose pandas index is kept.
        available : list of labels, optional
            The arms to choose among. By default, all that are not retired.
        """
        n = whole_number("n", n, 0, MAX_ROWS)
        contexts = self._problem.contexts.for_value(context, n)
        mask = self._allowed(available)
        index = self._problem.contexts.row_labels(context)
        with self._lock:
            view, rng = self.view(), generator(int(self._rng.integers(2**63)))
        assigned = assignments(view, n, contexts, mask, rng)
        return assigned if index is None else assigned.set_axis(index)

    @spinner("Sampling")
    def traffic_split(
        self, context: Context | None = None, *, available: Iterable[Hashable] | None = None
    ) -> xr.DataArray:
        """The probability with which ``assign`` would now give each arm.

        Parameters
        ----------
        context : dict, Series or DataFrame, optional
        available : list of labels, optional
            The arms to choose among. By default, all that are not retired.
        """
        contexts = self._problem.contexts.for_value(context)
        mask = self._allowed(available)
        [split] = traffic_split(self.view(), contexts, mask)
        return xr.DataArray(split, {"arm": self._problem.arms.index}, "arm", name="traffic_split")

    def retire(self, *arms: Hashable) -> None:
        """Take arms out of choices, P(best) and losses. Their rows stay, and more may come."""
        with self._lock:
            self._log.retire(*arms)

    def update(
        self,
        arm: Hashable,
        reward: Any,
        context: Context | None = None,
        *,
        repeats: int = 1,
        id: Hashable | None = None,
        propensity: float | None = None,
        time: Time | None = None,
    ) -> None:
        """Observe a reward from an arm, or ``repeats`` identical rounds.

        Parameters
        ----------
        arm : label
        reward : number, array or dict
            With several outcomes, a dict of those that were seen.
        context : dict, Series or DataFrame, optional
            The round's contexts.
        repeats : int
            The number of identical rounds.
        id : str or int, optional
            If a row has this id, the new one amends it and keeps its period. An outcome that is
            left out is kept, and one that is None is cleared.
        propensity : float, optional
            The chance with which the arm was played, which is kept for ``evaluate``.
        time : number or timestamp, optional
            When it was played. A number counts periods. By default, in the present.
        """
        problem, kind = self._problem, ""
        others: dict[str, Any] = {}
        position, contexts = problem.arms.position(arm), problem.contexts.one(context)
        if type(repeats) is not int or repeats != 1:
            repeats = whole_number("repeats", repeats, 0, MOST_ROUNDS)
        if id is not None:
            others["id"] = id_of(id)
        if propensity is not None:
            others["propensity"] = number_in("propensity", propensity, "(0, 1]")
        if time is not None:
            kind, others["time"] = time_of(time)
        with self._lock:
            log, clock = self._log, None
            is_known = id is not None and others["id"] in log.places
            if is_known or (kind and others["time"] < log.clock.span[1]) or not repeats:
                return self._update_as_batch(position, reward, contexts, repeats, others, kind)
            if kind or log.clock.kind:
                moment = others.setdefault("time", log.clock.span[1])
                clock = log.clock_with(kind, (moment, moment))
                others["period"] = clock.period_of(moment)
            reward = problem.outcomes.one(position, reward, contexts)
            rows = log.stage_one(position, reward, repeats, contexts, others)
            return self._learner.absorb(rows, clock)

    def _update_as_batch(
        self,
        arm: int,
        reward: Any,
        contexts: np.ndarray,
        repeats: int,
        others: dict[str, Any],
        kind: str,
    ) -> None:
        """For a row that amends another, comes late, or has no rounds."""
        outcomes, places = self._problem.outcomes.flattened(reward)
        row = Rows(np.array([arm]), outcomes[None], contexts.copy(), np.array([repeats], float))
        given = {
            name: np.array([v], object if name == "id" else float) for name, v in others.items()
        }
        left_out = [place for place in range(len(outcomes)) if place not in places]
        batch = Batch(columns_of(row) | given, left_out, kind=kind)
        try:
            self._learner.apply(lambda log: enter(log, batch))
        except DataError as error:
            hint = " What is left out is kept: give None to clear it."
            raise DataError(error.problem + hint * bool(left_out and "id" in given)) from None

    def advance(self, time: Time) -> None:
        """Let the present be ``time``, with no new rows, unless it is later already."""
        kind, moment = time_of(time)
        with self._lock:
            self._learner.apply(lambda log: log.keep_time(kind, len(log), (moment, moment)))

    @spinner("Learning")
    def update_from(
        self,
        table: Table,
        *,
        arm: str | None = None,
        reward: str | Sequence[str] | Named | None = None,
        trials: str | None = None,
        context: Named | None = None,
        repeats: str | None = None,
        mean: str | None = None,
        sd: str | None = None,
        id: str | Sequence[str] | None = None,
        propensity: str | None = None,
        time: str | None = None,
        check_sums: bool = True,
    ) -> None:
        """Observe every row of a table, or none if any is bad. The options name its columns.

        Parameters
        ----------
        table : DataFrame or path
            A pandas or Polars frame, or a CSV, TSV, Parquet or xlsx file, or a folder of Parquet.
        arm : str, optional
            By default "arm", or the column that a formula calls it.
        reward : str or dict, optional
            By default each outcome's own name. For several, as in ``{"bought": "conversion"}``.
        trials : str, optional
            For totals: the number of rounds, of which ``reward`` is the sum.
        context : dict, optional
            The columns of each context, as in ``{"x": ["age", "income"]}``.
        repeats : str, optional
            The count of identical rows. By default it is "repeats", if there is such a column.
        mean, sd : str, optional
            With ``trials``: the rounds' mean, in place of their sum, and their standard deviation
            with n − 1 in the divisor.
        id : str or list of str, optional
            A row whose id is known amends the earlier one, and keeps its period. By default they
            are the columns that ids last came from, if the table has those.
        propensity : str, optional
            The chance with which the arm was played. By default "propensity", if that is there.
        time : str, optional
            When each row was played: numbers, which count periods, or timestamps.
        check_sums : bool
            With ``trials``, refuse rows that are the sums of others.
        """
        problem = self._problem
        others = {"trials": trials, "mean": mean, "sd": sd, "repeats": repeats, "time": time}
        arm = problem.origin.arm_column if arm is None else arm
        naming = Naming.of(problem, arm, reward, context, id, **others, propensity=propensity)
        sheet = read_table(table, naming.required, naming.optional, problem.arms)
        known = self._log.provenance.reading.get("id") or ["id"] * ("id" in self._log.names)
        naming = naming.completed(sheet, known, problem.moves)

        def edit(log: Log) -> None:
            before = log.moment
            enter(log, batch)
            if sheet.file and len(sheet.frame):
                log.provenance = log.provenance.with_file(
                    sheet, naming.required, before, log.moment, has_times=bool(batch.kind)
                )
            if id is not None:
                log.provenance = log.provenance.with_reading({"id": [*map(str, naming.id)]})

        with sheet.naming_rows():
            batch = read_batch(sheet, problem, naming)
            if check_sums and not naming.is_history:
                refuse_sums(sheet, arm, batch.totals, "check_sums=False", are_arms_known=True)
            with self._lock:
                self._learner.apply(edit)
        for note in batch.notes:
            _log.warning(note)

    @spinner("Sampling")
    def prob_best(
        self, context: Context | None = None, *, tolerance: float | None = None
    ) -> xr.DataArray:
        """The posterior probability that each arm is the best, with ties split evenly.

        Parameters
        ----------
        context : dict, Series or DataFrame, optional
            One, or a table over which each arm's value is averaged. By default, the log's own.
        tolerance : float, optional
            The most that the result's attribute ``standard_error`` may be: by default 0.004 where
            draws are cheap, and otherwise 0.01.
        """
        if tolerance is not None:
            tolerance = number_in("tolerance", tolerance, "[0.0001, 0.02]")
        view = self.view()
        chances, error = view.look.prob_best(audience(view, context), view.allowed(), tolerance)
        coords = {"arm": self._problem.arms.index}
        return xr.DataArray(chances, coords, "arm", "prob_best", {"standard_error": error})

    def entropy(self, context: Context | None = None) -> float:
        """The entropy of ``prob_best`` in nats: what is left of H(P₀)."""
        return entropy_of(self.prob_best(context).values)

    @spinner("Sampling")
    def summary(
        self,
        context: Context | None = None,
        *,
        control: Hashable | None = None,
        ci_prob: float = 0.89,
        by: str | Sequence[str] | None = None,
    ) -> pd.DataFrame:
        """By arm: pulls, the observed mean, the value's mean and interval, P(best) and the loss.

        ``expected_loss`` is what is lost per round, on average, by settling on that arm now. A
        model with the guardrail ``is_safe`` also has ``prob_safe``.

        Parameters
        ----------
        context : dict, Series or DataFrame, optional
            As for ``prob_best``.
        control : label, optional
            Adds ``lift`` over this arm with its interval, ``difference`` and
            ``prob_beats_control``.
        ci_prob : float
            The probability in each equal-tailed interval.
        by : str or list of str, optional
            Contexts that name segments. There is then a row for each segment and arm.
        """
        return summarize(self.view(), context, control, ci_prob, by)

    @spinner("Sampling")
    def posterior(
        self, context: Context | None = None, *, draws: int = 1000, chains: int = 4
    ) -> xr.DataTree:
        """Independent chains of draws for ArviZ, with the prior, the data and a ``bandit`` group.

        Parameters
        ----------
        context : dict, Series or DataFrame, optional
            Without one, a contextual model leaves out whatever depends on it.
        draws, chains : int
            The length of each chain, and their number.
        """
        draws, chains = whole_number("draws", draws), whole_number("chains", chains)
        contexts = self._problem.contexts
        known = None if context is None and contexts.needed else contexts.for_value(context)
        return build_tree(self.view(), known, draws, chains)

    @spinner("Sampling")
    def diagnose(self, context: Context | None = None) -> Diagnosis:
        """Check the model, the decision and the sampler. ``ok`` is True if nothing is wrong.

        ``context`` is as for ``prob_best``.
        """
        view = self.view()
        is_unknown = context is None and view.problem.contexts.needed and not view.log.pulls().any()
        return diagnosed(Checks(Standing(view, None if is_unknown else audience(view, context))))

    @spinner("Sampling")
    def verdict(self, tolerance: float | None = None, context: Context | None = None) -> Verdict:
        """Whether to ``stop``, on which ``arm``, what ``kind`` of stop it is, and the ``reason``.

        It stops once settling on an arm has an expected loss per round under ``tolerance``, if that
        arm is probably safe, no check fails, and the decision survives every reasonable doubt.

        Parameters
        ----------
        tolerance : float, optional
            By default 0.2% of the leader's value, or 1% of a round's spread if that is less.
        context : dict, Series or DataFrame, optional
            As for ``prob_best``.
        """
        view = self.view()
        return decide(Checks(Standing(view, audience(view, context))), tolerance)

    @spinner("Sampling")
    def trajectory(
        self, context: Context | None = None, *, points: int = 50, beliefs: bool = True
    ) -> xr.Dataset:
        """How the ``pulls`` and the beliefs came about, over ``t``.

        Parameters
        ----------
        context : dict, Series or DataFrame, optional
        points : int
            The most moments to report.
        beliefs : bool
            Whether to replay the log, for a rough ``prob_best`` and ``entropy``.
        """
        view = self.view()
        return replay(
            view, audience(view, context) if beliefs else None, whole_number("points", points)
        )

    def to_pymc(self) -> pm.Model:
        """An ordinary PyMC model with the history observed, for ``pm.sample`` and the like.

        A moving parameter has a value for each ``period``. ``expected_reward`` is the present's.
        """
        view = self.view()
        if view.problem.moves:
            return unrolled_model(view.problem, view.timeline, are_rounds="trials" not in view.log)
        return observed_model(view.problem, view.log.weighted(), "trials" not in view.log)

    @spinner("Learning")
    def with_model(
        self,
        model: pm.Model,
        *,
        context: Sequence[str] | None = None,
        outcomes: Sequence[str] | None = None,
    ) -> "Bandit":
        """A new bandit with the same history and settings under another model.

        Parameters
        ----------
        model : pymc.Model
            It may add arms. A converted bandit takes the same kind of source model, whose own rows
            are not added.
        context, outcomes : list of str, optional
            By default, this bandit's.
        """
        names = self._problem.declared_context if context is None else context
        old = self._agent
        before = old.problem.outcomes.names, old.problem.origin.settings
        problem = saving.read_successor(model, names, outcomes, *before)
        problem = minimized(problem) if is_minimized(old.problem) else problem
        agent = Agent.carried_over(problem, old.policy, old.inference, old.discount)
        log = Log.of(self.view().log.history(), problem, agent.discount)
        seed = derived_seed(self._seed, "with_model")
        return restored(agent, log, Resume(seed, self._is_seeded))

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the history, settings and random state to one netCDF file, atomically.

        Parameters
        ----------
        path : str or Path
        overwrite : bool
            Unless it is set, nothing is lost. Whatever another writer has saved there of this
            experiment is merged, into the file and into this bandit. Any other file is kept
            beside it under a new name.
        """
        with locked(path) as target, self._lock:
            log, keep_old = (self._log, False) if overwrite else saved.reconciled(target, self._log)
            if log is not self._log:
                self._learner, self._log, self._view = self._learner.successor(log), log, None
            checksum = saving.write(target, *self.__getstate__(), keep_old)
            log.provenance = replace(log.provenance, checksum=checksum)

    def view(self) -> View:
        """What the bandit knows now, frozen. Every report is worked out from this."""
        with self._lock:
            log, engine, learner = self._log, self._agent.engine, self._learner
            if self._view is None or self._view.log.version != log.version:
                seed = derived_seed(self._seed, "look", *log.end)
                live = learner.posterior and Posterior(engine, learner.settled, generator(seed))
                self._view = View(self._agent, log.copy(), seed, live)
            return self._view

    def _allowed(self, available: Iterable[Hashable] | None) -> np.ndarray | None:
        return self._log.allowed(None if available is None else self._problem.arms.mask(available))

    def __repr__(self) -> str:
        facts = describe(self.view())
        lines = [
            f"{name if i == 0 else '':<12}{line}"
            for name, text in facts.items()
            for i, line in enumerate(text)
        ]
        return "\n  ".join(["Bandit", *lines])

    def _repr_html_(self) -> str:
        return titled_facts("Bandit", describe(self.view()))


def restored(agent: Agent, log: Log, resume: Resume) -> Bandit:
    """A bandit that has this log, and goes on as ``resume`` says."""
    bandit = object.__new__(Bandit)
    bandit.__setstate__((agent, log, resume))
    return bandit


def _after_fork() -> None:
    for hook in list(_fork_hooks):
        if part_ways := hook():
            part_ways()


_fork_hooks: set[weakref.WeakMethod[Callable[..., None]]] = set()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


@spinner("Loading")
def load(
    path: str | os.PathLike[str],
    model: pm.Model,
    *,
    policy: Policy | None = None,
    context: Sequence[str] | None = None,
    outcomes: Sequence[str] | None = None,
    random_seed: RandomSeed = None,
) -> Bandit:
    """Read a saved bandit. No code in the file is run, so the model must be given again.

    Parameters
    ----------
    path : str or Path
    model : pymc.Model
        Under another than the saved one, the posterior is rebuilt from the history. A converted
        bandit takes its source model, whose own rows are not added.
    policy : Policy, optional
        Needed only for a policy of your own.
    context, outcomes : list of str, optional
        Needed only for a model with other ones.
    random_seed : int or numpy.random.Generator, optional
        A new seed. Without one, a seeded bandit continues exactly, and an unseeded one chooses
        independently in each load.
    """
    agent, log, resume = saving.read(saved.read(path), model, policy, context, outcomes)
    return restored(agent, log, resume.seeded(random_seed))
