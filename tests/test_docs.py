"""Every code block of the manual runs and prints what is shown, and every link leads somewhere."""

import os
import re
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NUMBER = r"(-?\d[\d,]*(?:\.\d+)?(?:e[-+]\d+)?)"


def blocks(language):
    """For each page, its code and the outputs that stand right below that."""
    pattern = rf"^```{language}\n(.*?)^```(?:\n\n```text\n(.*?)^```)?"
    for page in PAGES:
        if found := re.findall(pattern, page.read_text("utf-8"), re.M | re.S):
            yield pytest.param(*map("\n".join, zip(*found, strict=True)), id=page.name)


def is_close(shown, printed):
    """Another processor's rounding may send a sampler another way, so a last digit may differ."""
    digit = 10.0 ** Decimal(shown := shown.replace(",", "")).as_tuple().exponent
    error = abs(float(shown) - float(printed.replace(",", "")))
    return error <= 0.02 * abs(float(shown)) + (1.5 * digit if digit < 1 else 0)


def missing(shown, printed):
    """The lines that were not printed, in their order, whatever the spacing."""
    printed, start = " ".join(printed.split()), 0
    for line in filter(str.strip, shown.splitlines()):
        parts = re.split(NUMBER, " ".join(line.split()))
        for match in re.compile(NUMBER.join(map(re.escape, parts[::2]))).finditer(printed, start):
            if all(map(is_close, parts[1::2], match.groups())):
                start = match.end()
                break
        else:
            yield line


def test_a_stale_output_is_noticed():
    printed = "arm  mean\nA 0.304\nB 1,200 rounds"
    assert not list(missing("arm mean\n  A   0.30\nB 1,200\nrounds", printed))
    assert list(missing("A 0.35\nB 1,200 visits\nB 1,200", printed)) == ["A 0.35", "B 1,200 visits"]


def run_quietly(command, shown, folder):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "MPLBACKEND": "Agg", "OMP_NUM_THREADS": "1"}
    # ArviZ's prior sensitivity uses a deprecated name of xarray's.
    environment["PYTHONWARNINGS"] = "ignore::FutureWarning:arviz_stats.utils"
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "Warning" not in result.stderr, result.stderr
    assert not list(missing(shown, result.stdout)), result.stdout


@pytest.mark.parametrize(("code", "shown"), list(blocks("python")))
@pytest.mark.slow
def test_python_blocks_run(code, shown, tmp_path):
    (tmp_path / "page.py").write_text(code, "utf-8")
    run_quietly([sys.executable, "page.py"], shown, tmp_path)


@pytest.mark.parametrize(("code", "shown"), list(blocks("sh")))
@pytest.mark.slow
def test_shell_blocks_run(code, shown, tmp_path):
    # These tests are already installed and running.
    commands = re.sub(r"pip install uv && uv run (pytest.*)?", "", code)
    run_quietly(["sh", "-ec", commands], shown, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8").lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
