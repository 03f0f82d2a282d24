"""No row is lost, invented or misread: a file gives the clean result, or its row and the cause."""

import datetime
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest

import bayesbandit as bb


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(text, name="log.csv"):
    with open(name, "w", encoding="utf-8", newline="") as file:
        file.write(text)
    return name


def workbook(*rows):
    book = openpyxl.Workbook()
    for row in [("arm", "reward"), *rows]:
        book.active.append(row)
    book.save("log.xlsx")
    return "log.xlsx"


def history(table, arms=("A", "B"), model=bb.models.gaussian, **columns):
    bandit = bb.Bandit(model(list(arms)))
    bandit.update_from(table, **columns)
    return bandit.history


def totals(table):
    return history(table, model=bb.models.beta_bernoulli, trials="n")["repeats"].tolist()


def rewards(cells, delimiter=","):
    lines = [f"arm{delimiter}reward", *(f'A{delimiter}"{cell}"' for cell in cells)]
    return history(saved("\n".join(lines)))["reward"].tolist()


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["337,300.00", "12.5"], [337_300, 12.5]),
        (["1.234,50", "1.234", "7"], [1234.5, 1234, 7]),
        (["1,250,000", "20,000"], [1_250_000, 20_000]),
        (["1\xa0234,5", "1 000"], [1234.5, 1000]),
        (["1'234.5", "−2"], [1234.5, -2]),
        (["$9.50", "-$1,200.00", "$-3"], [9.5, -1200, -3]),
        (["9,50 €", "1.200,00 €"], [9.5, 1200]),
        (["000000000000000001.5", "0.00000000000000000025"], [1.5, 2.5e-19]),
    ],
)
def test_numbers_as_they_are_displayed(cells, values, delimiter):
    assert rewards(cells, delimiter) == values


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        (["$9.50", "€9.50"], "not a plain number"),
        (["1", "12%"], "Row 3 .* not a plain number"),
        (["1.5", "2,5"], "Row 3 .* not a plain number"),
        (["1.5", "12,34.5"], "Row 3 .* not a plain number"),
        (["€950", "€1.234"], "Row 3 .* thousands"),
        (["950", "1.200"], "Row 3 .* thousands"),
        ([*["0,5"] * 2000, "1.5"], "not a plain number"),
    ],
)
def test_numbers_that_could_be_misread(cells, cause):
    with pytest.raises(bb.DataError, match=cause):
        rewards(cells)


def test_numbers_as_databases_and_advertising_tools_write_them():
    assert rewards(["$1,200", "$950", "0"]) == rewards(["1,200", "950", "0"]) == [1200, 950, 0]
    assert rewards(["1.250", "0"]) == [1.25, 0]
    assert rewards(["t", "f"]) == [1, 0]
    assert totals(saved('arm,reward,n\nA,"1,000","10,250"\n')) == [1000, 9250]
    assert totals(saved("arm;reward;n\nA;1.000;10.250\n")) == [1000, 9250]
    assert history(saved("arm,reward\nt,1\n"), [False, True])["arm"].tolist() == [True]


def test_a_column_with_three_decimals():
    assert rewards(["1.234", "20.500"]) == rewards(["1,234", "20,500"], ";") == [1.234, 20.5]
    assert rewards(["950", "1.2000"]) == [950, 1.2]


@pytest.mark.parametrize("seed", range(20))
def test_formatted_numbers_are_right_or_refused(seed):
    rng = np.random.default_rng(seed)
    digits, (thousands, decimal) = rng.choice([1, 2, 4]), rng.choice([",.", ".,", " ,", "'."])
    values = (rng.normal(size=5) * 10.0 ** rng.integers(8, size=5)).round(digits)
    marks = str.maketrans(",.", thousands + decimal)
    cells = [f"{value:,.{digits}f}".translate(marks) for value in values]
    assert rewards(cells, rng.choice([",", ";"])) == values.tolist()


def test_a_number_in_a_workbook_is_not_read_as_text():
    assert history(workbook(("A", 1.234), ("B", "2,5")))["reward"].tolist() == [1.234, 2.5]


@pytest.mark.parametrize("delimiter", ",\t|")
def test_counts_with_points_for_thousands(delimiter):
    with pytest.raises(bb.DataError, match=r"Row 2 .*'1.000'.* thousands"):
        totals(saved("arm,reward,n\nA,1.000,20.000\n".replace(",", delimiter)))


def test_counts_that_were_worked_out_from_rates():
    table = pd.DataFrame({"arm": ["A"], "reward": [0.29 * 100], "n": [100]})
    assert totals(table) == totals(saved(table.to_csv())) == [29, 71]
    with pytest.raises(bb.DataError, match=r"29\.001 .* whole number"):
        totals(table.assign(reward=29.001))


@pytest.mark.parametrize(
    "text",
    [
        'arm\treward\tnote\nA\t1\t"red shoes\nB\t0\tx\nA\t0\ty\nB\t1\tsize 9"\nA\t1\tz\n',
        'note,arm,reward\n"red shoes,A,1\nsize 9",B,0\n',
        'arm,note,reward,more\rA,"red,1,x\rB,y,0,9" wide\rA,z,1,w\r',
        'arm,reward,note\nA,1,"red shoes\nB,0,x\nA,0,"a, b"\n',
        'arm,reward,note\nA,1,"red shoes\nB,0,x\n',
    ],
)
def test_a_stray_quote(text):
    with pytest.raises(bb.DataError, match=r"Row 2 of log.csv: .*quote"):
        history(saved(text))


def test_a_note_of_several_lines_is_no_stray_quote():
    assert len(history(saved('arm,reward,note\nA,1,"Hi, all,\nfine, thanks, Jo"\nB,0,\n'))) == 2
    assert len(history(saved('arm,reward,note\nA,1,"Ordered\nMay 3, 2026"\nB,0,\n'))) == 2


@pytest.mark.parametrize("before", [0, 2**18 - 1])
def test_a_cell_too_many_in_any_row(before):
    with pytest.raises(bb.DataError, match=f"Row {before + 2} of log.csv.* more cells"):
        history(saved("arm,reward,note\n" + "B,0,\n" * before + "A,1,250,\nB,2,\n"))


def test_a_header_that_was_sorted_into_the_rows():
    with pytest.raises(bb.DataError, match=r"Row 1 .* above the header"):
        history(saved("A,1\nA,0\narm,reward\nB,1\nA,1\n"))
    with pytest.raises(bb.DataError, match=r"Row 1 .* above the header"):
        history(saved("A,1\nA,0\narm,reward\nB,1\n"))
    assert len(history(saved("Rows,1\narm,reward\nB,1\n"))) == 1


@pytest.mark.parametrize(
    ("row", "cause"),
    [(("#REF!", "#REF!"), "#REF!"), (("A", "#N/A"), "#N/A"), (("=A2", "=B2"), "no stored value")],
)
@pytest.mark.parametrize("after", [[], [("B", 0)]])
def test_a_broken_row_of_a_workbook(row, cause, after):
    with pytest.raises(bb.DataError, match=f"Row 3 of log.xlsx.*{cause}"):
        history(workbook(("A", 1), row, *after))


def test_formulas_with_stored_values():
    with zipfile.ZipFile(workbook(("A", "=1+1"), ('=""', '=""'), ("B", 0, "#REF!"))) as book:
        parts = {name: book.read(name).decode() for name in book.namelist()}
    with zipfile.ZipFile("log.xlsx", "w") as book:
        for name, xml in parts.items():
            xml = xml.replace("<v />", "<v/>").replace("<v></v>", "<v/>")
            xml = xml.replace("1+1</f><v/>", "1+1</f><v>2</v>")
            book.writestr(name, xml.replace('><f>""', ' t="str"><f>""'))
    assert history("log.xlsx")["reward"].tolist() == [2, 0]


@pytest.mark.parametrize(
    "arms",
    [
        list(pd.date_range("2024-03-01", periods=2)),
        list(pd.to_datetime(["2024-03-01 09:00:00.0", "2024-03-01 09:00:00.5"], utc=True)),
        list(pd.to_timedelta([1, 2], "D")),
    ],
)
def test_times_as_pandas_writes_them(arms):
    text = pd.DataFrame({"arm": arms, "reward": 1}).to_csv()
    assert history(saved(text), arms)["arm"].tolist() == arms


@pytest.mark.parametrize(
    ("cell", "arms"),
    [("1.10", [1.1, 2]), ("1e-05", [0.00001, 1]), ("TRUE", [True, False]), ("e\u0301", ["é", "e"])],
)
def test_another_spelling_of_an_arm(cell, arms):
    assert history(saved(f"arm,reward\n{cell},1\n"), arms)["arm"].tolist() == arms[:1]


@pytest.mark.parametrize(("given", "arms"), [("1", [1, 2]), ("A ", ["A", "B"]), (1.0, ["1", "2"])])
def test_one_rule_wherever_a_label_comes_in(given, arms):
    bandit = bb.Bandit(bb.models.beta_bernoulli(arms), bb.MinimumShare(bb.Thompson(), {given: 1}))
    bandit.update(given, 1)
    bandit.update_from({"arm": [given], "reward": 1})
    assert [*bandit.history["arm"], bandit.choose(), bandit.choose(available=[given])] == arms[
        :1
    ] * 4
    assert bandit.summary(control=given)["lift"].iloc[0] == 0
    bandit.retire(given)
    assert bandit.retired == arms[:1]


def test_a_label_of_text_is_not_taken_for_its_number():
    with pytest.raises(bb.DataError, match="Unknown arm"):
        history(saved("arm,reward\n1.10,1\n"), ["1.1", "1.2"])
    with pytest.raises(bb.DataError, match="Unknown arm"):
        history(workbook((7, 1)), ["7", "007"])
    assert history(workbook((7, 1)), ["007", "008"])["arm"].tolist() == ["007"]


def test_a_damaged_parquet_file(tmp_path):
    whole = pd.DataFrame({"arm": ["A"] * 9, "reward": 1}).to_parquet()
    (tmp_path / "log.parquet").write_bytes(whole[:4] + bytes(40) + whole[44:])
    with pytest.raises(bb.DataError, match=r"log.parquet .*damaged"):
        history("log.parquet")


def test_a_zip_that_is_no_workbook():
    with zipfile.ZipFile("log.xlsx", "w") as archive:
        archive.writestr("log.csv", "arm,reward\nA,1\n")
    with pytest.raises(bb.DataError, match=r"log.xlsx .*not a workbook"):
        history("log.xlsx")


@pytest.mark.parametrize("name", ["log.jsonl", "log.ndjson", "log.csv"])
def test_json_lines(name):
    with pytest.raises(bb.DataError, match="holds JSON"):
        history(saved('{"arm": "A", "reward": 1}\n{"arm": "B", "reward": 0}\n', name))


def test_dates_of_a_workbook_are_no_rewards():
    with pytest.raises(bb.DataError, match=r"Row 2 .* not a plain number"):
        history(workbook(("A", datetime.date(2024, 3, 1))))


def test_a_header_alone():
    assert history(saved("arm,reward\n")).empty
    assert history(workbook()).empty


def test_cells_that_hold_lists():
    with pytest.raises(bb.DataError, match="holds lists"):
        history({"arm": ["A"], "reward": [[1, 2]]})
    tags = pd.array([["new"]], pd.ArrowDtype(pa.list_(pa.string())))
    assert totals({"arm": ["A"], "reward": [1], "n": [3], "tags": tags}) == [1, 2]


def test_a_long_file_is_known_in_another_format_and_order(tmp_path):
    log = pd.DataFrame({"arm": ["A", "B"] * 6000, "reward": np.arange(12_000) % 7})
    log.to_csv(tmp_path / "day.csv", index=False)
    log[::-1].to_parquet(tmp_path / "day.parquet", index=False)
    (bandit := bb.Bandit(bb.models.gaussian(["A", "B"]))).update_from(tmp_path / "day.csv")
    with pytest.raises(bb.DataError, match="given before"):
        bandit.update_from(tmp_path / "day.parquet")


@pytest.mark.parametrize("dtype", ["category", "str", "string[pyarrow]", object])
@pytest.mark.parametrize("labels", [["A", "B"], ["1", "2"]])
def test_a_parquet_file_is_known_whatever_the_types_of_its_columns(dtype, labels, tmp_path):
    log = pd.DataFrame({"arm": labels * 2, "reward": [0, 1, 1, 1], "note": ["x", None, "y", "x"]})
    log.to_csv(tmp_path / "day.csv", index=False)
    log.astype({"arm": dtype, "note": dtype}).to_parquet(tmp_path / "copy.parquet")
    bandit = bb.Bandit(bb.models.beta_bernoulli(labels))
    bandit.update_from(tmp_path / "copy.parquet")
    assert bandit.history["arm"].tolist() == labels * 2
    bandit = bb.Bandit(bb.models.beta_bernoulli(labels))
    bandit.update_from(tmp_path / "day.csv")
    log.astype({"arm": dtype, "note": dtype}).to_parquet(tmp_path / "day.parquet")
    with pytest.raises(bb.DataError, match="given before"):
        bandit.update_from(tmp_path / "day.parquet")


def test_a_column_that_is_not_read_may_hold_bytes(tmp_path):
    bandit = bb.Bandit(bb.models.beta_bernoulli(["A", "B"]))
    for day, note in enumerate([b"\xff", b"\xfe"]):
        log = pd.DataFrame({"arm": ["A", "B"], "reward": [day, 1], "note": note})
        log.to_parquet(tmp_path / "day.parquet")
        bandit.update_from(tmp_path / "day.parquet")
    assert len(bandit.history) == 4
