"""Ctrl-C is a KeyboardInterrupt, and leaves a usable bandit, wherever it lands."""

import gc
import os
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import numba
import numpy as np
import pymc as pm
import pytest
from helpers import ARM, build, simulate

import bayesbandit as bb
from bayesbandit.compiling import kernel, uninterrupted

SENDER = """
import os, signal, sys, time
for delay in sys.stdin:
    time.sleep(float(delay))
    os.kill(int(sys.argv[1]), signal.SIGINT)
"""


def normal_inverse_gamma():
    precision = pm.Gamma("precision", 2, 2, **ARM)
    pm.Normal("reward", pm.Normal("mu", 0, tau=precision, **ARM), tau=precision, **ARM)


def dirichlet():
    p = pm.Dirichlet("p", np.ones((3, 4)))
    pm.Categorical("reward", p, **ARM)
    pm.Deterministic("expected_reward", p[:, 1], **ARM)


def hurdle():
    p, rate = pm.Beta("p", 1, 1, **ARM), pm.Gamma("rate", 2, 2, **ARM)
    pm.HurdleGamma("reward", p, alpha=2, beta=rate, default_transform=None, **ARM)


def linear():
    pm.Normal("reward", pm.Normal("w", pm.Normal("level"), **ARM), **ARM)


def logistic():
    pm.Bernoulli("reward", logit_p=pm.Normal("w", pm.Normal("level"), **ARM), **ARM)


# The model, its number of arms, and a word for how it is inferred.
ENGINES = {
    "beta": (lambda: pm.Bernoulli("reward", pm.Beta("p", 1, 1, **ARM), **ARM), 3, "Beta"),
    "gamma": (lambda: pm.Poisson("reward", pm.Gamma("rate", 1, 1, **ARM), **ARM), 3, "Gamma"),
    "dirichlet": (dirichlet, 3, "Dirichlet"),
    "normal inverse gamma": (normal_inverse_gamma, 3, "Normal-inverse-gamma"),
    "linear": (linear, 3, "Gaussian"),
    "product": (hurdle, 3, "Beta"),
    "particles": (logistic, 3, "particles"),
    "nuts": (logistic, list(range(45)), "NUTS"),
}


def started(name, policy=bb.Thompson()):  # noqa: B008
    body, arms, engine = ENGINES[name]
    inference = "mcmc" if engine in ("particles", "NUTS") else "auto"
    bandit = bb.Bandit(build(body, arms), policy, inference=inference, random_seed=0)
    if engine == "NUTS":
        bandit.update_from({"arm": arms, "reward": np.arange(len(arms)) % 2, "repeats": 5000})
    for _ in range(20):
        play(bandit)
    assert engine in repr(bandit)
    return bandit


def play(bandit):
    bandit.update(bandit.choose(), int(np.random.default_rng().random() < 0.5))
    bandit.view()


@pytest.fixture
def python_handles_ctrl_c():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.skipif(os.name != "posix", reason="It needs POSIX signals.")
@pytest.mark.usefixtures("python_handles_ctrl_c")
@pytest.mark.parametrize(
    ("name", "times"),
    [
        ("beta", 50),
        ("particles", 50),
        *(
            pytest.param(name, 500, marks=pytest.mark.slow)
            for name in ["beta", "particles", "nuts"]
        ),
    ],
)
def test_real_signals(name, times):
    bandit, endings = started(name), Counter()

    def until_interrupted(delay):
        # A sender that needed the GIL could only strike where this thread gives it up.
        sender.stdin.write(f"{delay}\n")
        sender.stdin.flush()
        deadline = time.monotonic() + 3
        while time.monotonic() < deadline:
            play(bandit)

    # Python drops a Ctrl-C that lands in a finaliser, as of what earlier tests have left.
    gc.collect()
    command = [sys.executable, "-c", SENDER, str(os.getpid())]
    with subprocess.Popen(command, stdin=subprocess.PIPE, text=True) as sender:
        for delay in np.random.default_rng(0).uniform(0.002, 0.01, times):
            try:
                until_interrupted(delay)
                endings["swallowed"] += 1
            except BaseException as error:
                endings[type(error).__name__] += 1
            # Or a long refit would be undone each time, and take every later signal.
            play(bandit)
    assert endings == {"KeyboardInterrupt": times}
    view = bandit.view()
    points, absorbed = view.posterior.engine.absorbed_likelihood(view.posterior.state)
    logged = view.problem.likelihood.pointwise(points, view.rows) @ view.rows.weight
    np.testing.assert_allclose(np.diff(absorbed), np.diff(logged), atol=1e-5)
    assert bandit.summary()["pulls"].sum() == bandit.history["repeats"].sum()


@pytest.mark.parametrize(
    ("name", "policy"),
    [
        *((name, bb.Thompson()) for name in ENGINES if name != "nuts"),
        pytest.param("nuts", bb.Thompson(), marks=pytest.mark.slow),
        ("beta", bb.KLUCB()),
        ("beta", bb.IDS()),
        ("linear", bb.BayesUCB()),
    ],
)
@pytest.mark.usefixtures("python_handles_ctrl_c")
def test_numba_runs_no_python_that_ctrl_c_could_reach(name, policy):
    bandit, exposed = started(name, policy), set()

    def work():
        play(bandit)
        bandit.prob_best()
        simulate(bandit, build(*ENGINES[name][:2]), horizon=3, replications=2)

    def note(frame, event, _):
        is_numba = event == "call" and frame.f_code.co_filename.startswith(folder)
        if is_numba and signal.getsignal(signal.SIGINT) is handler:
            exposed.add(frame.f_code.co_qualname)

    folder, handler = str(Path(numba.__file__).parent), signal.getsignal(signal.SIGINT)
    work()
    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
    assert not exposed


@pytest.mark.usefixtures("python_handles_ctrl_c")
def test_ctrl_c_waits_for_the_compiler():
    def interrupting():
        pass

    @numba.extending.overload(interrupting)
    def _():
        signal.raise_signal(signal.SIGINT)
        return lambda: None

    scope = {"interrupting": interrupting}
    exec("def function(): interrupting()", scope)  # With no file, it is never cached.
    compiled = kernel()(scope["function"])
    with pytest.raises(KeyboardInterrupt):
        compiled()
    assert compiled.signatures
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_other_threads_leave_the_handler_alone():
    seen = []
    look = uninterrupted()(lambda: seen.append(signal.getsignal(signal.SIGINT)))
    (thread := threading.Thread(target=look)).start()
    thread.join()
    assert seen == [signal.getsignal(signal.SIGINT)]
