"""Long work shows itself in a terminal, and nowhere else."""

import threading
import time

import pytest
from rich.console import Console

from bayesbandit import output


@pytest.mark.parametrize(("is_terminal", "patience"), [(1, 0), (1, 60), (0, 0)])
def test_a_spinner_shows_only_long_work_in_a_terminal(capsys, monkeypatch, is_terminal, patience):
    monkeypatch.setattr(Console, "is_terminal", bool(is_terminal))
    monkeypatch.setattr(output, "_display", threading.Lock())
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(output, "_PATIENCE", patience)
    with output.spinner("Outer"), output.spinner("Inner"):
        time.sleep(0.3)
    printed = capsys.readouterr()
    assert ("Outer" in printed.err) == (is_terminal and not patience)
    assert "Inner" not in printed.err
    assert not printed.out
