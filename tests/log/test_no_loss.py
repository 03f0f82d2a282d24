"""No save destroys rows or another file, and no retry counts twice."""

import copy
import errno
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import bayesbandit as bb

MODEL = bb.models.beta_bernoulli(["A", "B"])


@pytest.fixture
def path(tmp_path):
    bandit = bb.Bandit(MODEL)
    bandit.update("A", 0)
    bandit.save(tmp_path / "bandit.nc")
    return tmp_path / "bandit.nc"


def n_rows(path):
    return len(bb.load(path, MODEL).history)


@pytest.mark.parametrize("n_second", [0, 1, 2])
@pytest.mark.parametrize("is_copy", [False, True])
def test_the_second_of_two_saves_is_merged(path, n_second, is_copy):
    """Their rows are equal, and yet are different rounds."""
    first = bb.load(path, MODEL)
    bandit = copy.deepcopy(first) if is_copy else bb.load(path, MODEL)
    first.update("B", 1)
    for _ in range(n_second):
        bandit.update("B", 1)
    alone = copy.copy(bandit)
    for writer in (first, bandit, first, alone, bandit):
        writer.save(path)
    assert bb.load(path, MODEL).history["period"].tolist() == [*range(2 + n_second)]
    assert bandit.summary()["mean"].tolist() == pytest.approx([1 / 3, 1 - 1 / (3 + n_second)])
    bb.Bandit(MODEL).save(path, overwrite=True)
    assert (n_rows(path), os.listdir(path.parent)) == (0, [path.name])


def test_a_merge_keeps_periods_logs_amendments_and_retired_arms(tmp_path):
    model, path = bb.models.beta_bernoulli(["A", "B", "C"]), tmp_path / "bandit.nc"
    first = bb.Bandit(model, discount=0.5)
    first.update_from({"id": [1, 2], "arm": "A", "reward": 0}, id="id")
    first.save(path)
    second = bb.load(path, model)
    for name, reward in [("both.csv", 1), ("second.csv", 0)]:
        pd.DataFrame({"arm": ["B", "B"], "reward": reward}).to_csv(tmp_path / name)
    first.update_from(tmp_path / "both.csv")
    first.update("A", 1, id=1)
    first.retire("C")
    second.update("A", 1, id=2)
    second.update_from(tmp_path / "second.csv")
    second.update_from(tmp_path / "both.csv")
    second.update("A", 0, repeats=0)
    first.save(path)
    second.save(path)
    for bandit in (second, bb.load(path, model)):
        assert bandit.history["reward"].tolist() == [1, 1, 1, 1, 0, 0]
        assert bandit.history["period"].tolist() == [0, 0, 1, 1, 2, 2]
        assert bandit.retired == ["C"]
        assert bandit.summary()["mean"][:2].tolist() == pytest.approx([1.25 / 2.25, 1.5 / 3.5])
        for name in ("both.csv", "second.csv"):
            with pytest.raises(bb.DataError, match="was given before"):
                bandit.update_from(tmp_path / name)


@pytest.mark.parametrize("id", [1, 2])
def test_one_id_that_both_changed_differently_is_refused(tmp_path, id):
    model, path = bb.models.gaussian(2), tmp_path / "bandit.nc"
    first = bb.Bandit(model)
    first.update(0, 0.0, id=1)
    second = copy.copy(first)
    first.update(0, 1.0, id=id)
    second.update(0, 2.0, id=id)
    first.save(path)
    saved, own = path.read_bytes(), second.history
    with pytest.raises(bb.DataError, match=f"Nothing was saved.*the id '{id}'"):
        second.save(path)
    assert (path.read_bytes(), second.history.equals(own)) == (saved, True)
    for reward in (1.0, 2.0):
        second.update(0, reward, id=id)
        second.save(path)
    first.save(path)
    assert first.history["reward"].iloc[-1] == 2


def test_a_writer_whose_model_lacks_an_arm_is_told_to_add_it(path):
    old, wider = bb.load(path, MODEL), bb.models.beta_bernoulli(["A", "B", "C"])
    new = bb.load(path, wider)
    new.update("C", 1)
    new.save(path)
    old.update("B", 1)
    with pytest.raises(bb.DataError, match=r"Nothing was saved.*'C', which the model lacks"):
        old.save(path)
    old.with_model(wider).save(path)
    assert bb.load(path, wider).history["arm"].tolist() == ["A", "C", "B"]


def test_saves_that_lose_nothing_just_replace_the_file(path):
    writer, reader = bb.load(path, MODEL), bb.load(path, MODEL)
    reader.choose()
    reader.save(path)
    for _ in range(2):
        writer.update("B", 1)
        writer.save(path)
    writer = writer.with_model(bb.models.beta_bernoulli(["B", "A"], 2))
    writer.update("A", 1)
    writer.save(path)
    assert (n_rows(path), os.listdir(path.parent)) == (4, [path.name])


def test_a_file_of_format_1_is_guarded_too(tmp_path):
    model, path = bb.models.linear(["control", "007"], ["age", "income"]), tmp_path / "old.nc"
    path.write_bytes((Path(__file__).parent / "fixtures" / "format-1-conjugate.nc").read_bytes())
    first, second = bb.load(path, model), bb.load(path, model)
    first.update("007", 1.0, {"x": [1, 1]})
    first.save(path)
    assert os.listdir(tmp_path) == [path.name]
    second.update("007", 2.0, {"x": [1, 1]})
    second.save(path)
    assert bb.load(path, model).history["reward"].tolist() == [1.5, -0.5, 1, 2]


def test_racing_threads_lose_no_row(path):
    def add_one(_):
        bandit = bb.load(path, MODEL)
        bandit.update("B", 1)
        bandit.save(path)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(add_one, range(9)))
    assert (n_rows(path), os.listdir(path.parent)) == (10, [path.name])


RACING = """
import os, sys, bayesbandit as bb
model = bb.models.gaussian(2)
bb.Bandit(model).save(sys.argv[1])
for writer in range(4):
    if not os.fork():
        for i in range(50):
            bandit = bb.load(sys.argv[1], model)
            bandit.update(0, 50.0 * writer + i)
            bandit.save(sys.argv[1])
        os._exit(0)
sys.exit(any([os.wait()[1] for _ in range(4)]))
"""


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_four_processes_lose_and_repeat_nothing(tmp_path):
    subprocess.run([sys.executable, "-W", "ignore", "-c", RACING, tmp_path / "b.nc"], check=True)
    history = bb.load(tmp_path / "b.nc", bb.models.gaussian(2)).history
    assert sorted(history["reward"]) == history["period"].tolist() == [*range(200)]
    assert os.listdir(tmp_path) == ["b.nc"]


@pytest.mark.parametrize("other", ["experiment", "csv", "damaged"])
def test_another_file_is_kept_beside_a_save(path, other, caplog):
    if other != "experiment":
        path.write_bytes(b"arm,reward\nA,1\n" if other == "csv" else path.read_bytes()[:900])
    contents = []
    for _ in range(2):
        contents.append(path.read_bytes())
        bb.Bandit(MODEL, random_seed=0).save(path)
    assert [path.with_name(f"bandit.{i}.nc").read_bytes() for i in (1, 2)] == contents
    assert "kept as bandit.1.nc" in caplog.text
    bb.Bandit(MODEL).save(path, overwrite=True)
    assert (n_rows(path), len(os.listdir(path.parent))) == (0, 3)


def test_a_file_with_a_context_that_the_model_dropped_is_kept(tmp_path):
    bandit = bb.Bandit(model := bb.models.linear(2, ["age"]), context=["x"])
    bandit.update(0, 1.0, {"x": [33.0]})
    bandit.save(tmp_path / "bandit.nc")
    bandit.with_model(bb.models.gaussian(2), context=[]).save(tmp_path / "bandit.nc")
    assert bb.load(tmp_path / "bandit.1.nc", model).history["age"].tolist() == [33]


FULL_DISK = """
import resource, sys, numpy as np, bayesbandit as bb
bandit = bb.load(sys.argv[1], bb.models.beta_bernoulli(["A", "B"]))
bandit.update_from({"arm": ["B"] * 50_000, "reward": np.ones(50_000)})
bandit.choose()
for limit in (0, 3000, 100_000):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
    try:
        bandit.save(sys.argv[1])
    except OSError as error:
        print(error.errno, bandit.choose())
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs resource limits")
@pytest.mark.slow
def test_a_full_disk_leaves_the_file_and_the_bandit(path):
    printed = subprocess.check_output([sys.executable, "-c", FULL_DISK, path], text=True)
    assert printed.split() == [str(errno.EFBIG), "B"] * 3
    assert (n_rows(path), os.listdir(path.parent)) == (1, [path.name])


KILLED = """
import os, sys, bayesbandit as bb
bandit = bb.load(sys.argv[1], bb.models.beta_bernoulli(["A", "B"]))
os.fsync = lambda file: os._exit(0)
for _ in range(3):
    os.wait() if os.fork() else bandit.save(sys.argv[1])
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.slow
def test_drafts_of_killed_saves_do_not_pile_up(path):
    subprocess.run([sys.executable, "-W", "ignore", "-c", KILLED, path], check=True)
    assert len(list(path.parent.glob(".*.tmp"))) == 1
    bb.load(path, MODEL).save(path)
    assert os.listdir(path.parent) == [path.name]


FORBIDDEN = """
import os, sys, bayesbandit as bb
model = bb.models.beta_bernoulli(["A", "B"])
bb.load(sys.argv[1], model)
os.chdir(os.path.dirname(sys.argv[1]))
os.chmod(".", 0o755)
os.chmod("bandit.nc", 0)
if not os.geteuid():
    os.seteuid(65534)
try:
    bb.load("bandit.nc", model)
except PermissionError as error:
    print(error)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")
def test_a_file_that_may_not_be_read_is_not_called_damaged(path):
    printed = subprocess.check_output([sys.executable, "-c", FORBIDDEN, path], text=True)
    assert "Permission denied: 'bandit.nc'" in printed


def test_a_file_given_again_is_refused(path):
    log, renamed = path.with_name("monday.csv"), path.with_name("copy.csv")
    for file in (log, renamed):
        file.write_text("arm,reward\nA,1\nB,0\n")
    bandit = bb.load(path, MODEL)
    bandit.update_from(log)
    bandit.save(path)
    for holder in (bandit, bb.load(path, MODEL), bandit.with_model(MODEL), copy.deepcopy(bandit)):
        with pytest.raises(bb.DataError, match=r"copy\.csv was given before.*counts twice"):
            holder.update_from(renamed)
        assert len(holder.history) == 3
    bandit.update_from(pd.read_csv(log))
    log.write_text("arm,reward\nA,1\n")
    bandit.update_from(str(log))
    assert len(bandit.history) == 6


def test_a_file_that_was_refused_can_be_given_again(path):
    (log := path.with_name("monday.csv")).write_text("arm,clicks\nA,1\n")
    bandit = bb.load(path, MODEL)
    with pytest.raises(bb.DataError, match="no column"):
        bandit.update_from(log)
    bandit.update_from(log, reward="clicks")
    assert len(bandit.history) == 2


def test_whatever_writers_do_no_saved_round_is_lost(tmp_path):
    rng, model, path = np.random.default_rng(0), bb.models.gaussian(2), tmp_path / "bandit.nc"
    writers, saved = [bb.Bandit(model)] * 3, set()
    writers[0].save(path)
    for step in range(120):
        who, action = rng.integers(3), rng.choice(["update", "save", "load", "copy"])
        if action == "update":
            writers[who].update(0, float(step))
        elif action == "load":
            writers[who] = bb.load(path, model)
            assert sorted(writers[who].history["reward"]) == sorted(saved)
        elif action == "copy":
            writers[who] = copy.deepcopy(writers[who - 1])
        else:
            saved |= set(writers[who].history["reward"])
            writers[who].save(path)
            assert sorted(writers[who].history["reward"]) == sorted(saved)
    assert bb.load(path, model).history["period"].tolist() == [*range(len(saved))]
