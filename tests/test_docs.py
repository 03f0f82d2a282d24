"""Every code block of the manual runs, and every link leads somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    for page in PAGES:
        found = re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)
        if found:
            yield pytest.param("\n".join(found), id=page.name)


def run_quietly(command, folder):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "MPLBACKEND": "Agg", "OMP_NUM_THREADS": "1"}
    # ArviZ's prior sensitivity uses a deprecated name of xarray's.
    environment["PYTHONWARNINGS"] = "ignore::FutureWarning:arviz_stats.utils"
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "Warning" not in result.stderr, result.stderr


@pytest.mark.parametrize("code", list(blocks("python")))
@pytest.mark.slow
def test_python_blocks_run(code, tmp_path):
    (tmp_path / "page.py").write_text(code, "utf-8")
    run_quietly([sys.executable, "page.py"], tmp_path)


@pytest.mark.parametrize("code", list(blocks("sh")))
@pytest.mark.slow
def test_shell_blocks_run(code, tmp_path):
    # These tests are already installed and running.
    commands = re.sub(r"pip install uv && uv run (pytest.*)?", "", code)
    run_quietly(["sh", "-ec", commands], tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8").lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
