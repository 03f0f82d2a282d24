"""A log as people save it gives the clean result, or a message with the row and the cause."""

import bz2
import gzip

import pandas as pd
import polars as pl
import pytest

import bayesbandit as bb
from bayesbandit.log import reading

CLEAN = "arm,reward,age\nA,1,0.5\nB,0,-1.25\nA,1,30\n"
FRAME = pd.DataFrame({"arm": ["A", "B", "A"], "reward": [1, 0, 1], "age": [0.5, -1.25, 30]})


def history(table, **options):
    model = bb.models.logistic(["A", "B"], ["age"])
    bandit = bb.Bandit(model, bb.Uniform(), context=["x"])
    bandit.update_from(table, **options)
    return bandit.history[list(FRAME)].to_numpy().tolist()


def written(tmp_path, text, name="log.csv"):
    (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return tmp_path / name


TEXTS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "semicolons and decimal points": CLEAN.replace(",", ";"),
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "no last newline": CLEAN.strip(),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,\n"),
    "rows of spaces": CLEAN.replace("\n", "\n  \n"),
    "cells of spaces": CLEAN + " , , \n",
    "header case and spaces": CLEAN.replace("arm,reward,age", " Arm ,REWARD, Age"),
    "padded cells": CLEAN.replace(",", " , "),
    "quotes": "\n".join('"' + line.replace(",", '","') + '"' for line in CLEAN.splitlines()),
    "TRUE and FALSE": CLEAN.replace(",1,", ",TRUE,").replace(",0,", ",FALSE,"),
    "a title": "Spring test, final\n\n" + CLEAN,
    "a separator hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "other columns": 'note,age,reward,arm\n"a, b",0.5,1,A\n"two\nlines",-1.25,0,B\n,30,1.0,A\n',
    "trailing commas": CLEAN.replace("\n", ",\n"),
}


@pytest.mark.parametrize("name", TEXTS)
def test_text_file(tmp_path, name):
    assert history(written(tmp_path, TEXTS[name])) == FRAME.to_numpy().tolist()


def test_other_formats(tmp_path):
    FRAME.to_parquet(tmp_path / "log.parquet")
    FRAME.to_excel(tmp_path / "log.xlsx", startrow=2)
    tables = [FRAME, pl.from_pandas(FRAME), FRAME.set_index("arm"), FRAME.convert_dtypes()]
    tables += [FRAME.astype({"arm": "category", "reward": bool}), FRAME.astype(str)]
    tables += [tmp_path / "log.parquet", str(tmp_path / "log.xlsx")]
    tables += [written(tmp_path, gzip.compress(CLEAN.encode()), "log.csv.gz")]
    tables += [written(tmp_path, bz2.compress(CLEAN.encode()), "log.csv.bz2")]
    (parts := tmp_path / "parts").mkdir()
    for i, part in enumerate([FRAME[:2], FRAME[2:]]):
        part.to_parquet(parts / f"part-{i}.parquet")
    (parts / "_SUCCESS").touch()
    for table in [*tables, parts]:
        assert history(table) == FRAME.to_numpy().tolist()


def test_named_columns():
    table = FRAME.set_axis(["variant", "clicked", "years"], axis=1)
    named = history(table, arm="variant", reward="clicked", context={"x": ["years"]})
    assert named == FRAME.to_numpy().tolist()


@pytest.mark.parametrize("arms", [["007", "7"], ["NA", "None"], [1, "b"], ["1.0", "1"], [2, 10]])
def test_labels_stay_themselves(tmp_path, arms):
    bandit = bb.Bandit(bb.models.beta_bernoulli(arms))
    bandit.update_from(written(tmp_path, f"arm,reward\n{arms[0]},1\n{arms[1]},0\n"))
    assert bandit.history["arm"].tolist() == arms


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("arm,reward,n\nA,1,5\nB,,5\n", "Row 3 of log.csv: 'reward' is empty.*write 0"),
        ("arm,reward,n\nA,1,5\n\nB,9,5\n", "Row 4 of log.csv: 9 'reward' out of 5 'n'"),
        ("arm,reward,n\nA,1,1.234\n", "Row 2 .* thousands"),
        ("arm,reward,n\nA,1,0x10\n", "Row 2 .* not a plain number"),
        ("arm,reward,n\nA,1,1,234\n", "Row 2 .* more cells"),
        ("arm,reward,n\nA,1,5\nA,1,1,234\n", "Row 3 .* more cells"),
        ("arm;reward;n\nA;1;1,234\n", "Row 2 .* thousands"),
        ("arm,reward,n\nA,1,5\nTotal,1,5\n", "Row 3 .* Unknown arm 'Total'"),
        ("arm,reward,n\nA,few,5\n", "Row 2 .* 'few'"),
        ("arm,clicks,n\nA,1,5\n", "no column 'reward'. Its columns are 'arm', 'clicks', 'n'"),
        ("arm,reward,reward,n\nA,1,0,5\n", "2 columns named 'reward'"),
        ("", "is empty"),
        (b"arm,reward,n\n" + b"A,1,5\n" * 9000 + b"\xe9,1,5\n", "not UTF-8"),
        ("arm,reward,n\nA,1,5\n".encode("utf-16"), "not UTF-8"),
    ],
    ids=lambda given: repr(given)[:50],
)
def test_what_is_ambiguous_is_refused(tmp_path, text, message):
    bandit = bb.Bandit(bb.models.beta_bernoulli(["A", "B"]))
    with pytest.raises(bb.DataError, match=message):
        bandit.update_from(written(tmp_path, text), trials="n")
    assert bandit.history.empty


@pytest.mark.parametrize("name", ["log.csv.gz", "log.xlsx", "log.parquet"])
def test_a_file_cut_short_is_refused(tmp_path, name):
    with pytest.raises(bb.DataError, match="cannot be read"):
        history(written(tmp_path, gzip.compress(CLEAN.encode())[:-6], name))


def test_a_file_past_the_limit_is_refused_unread(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "MAX_FILE_BYTES", 10)
    with pytest.raises(bb.DataError, match="larger than"):
        history(written(tmp_path, CLEAN))
