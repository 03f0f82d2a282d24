"""The command line. This module imports nothing heavy, so that --help is instant."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from bayesbandit import __version__

_MODEL_HELP = "a catalogue name, such as hierarchical, or file.py:function"
_POLICY_HELP = "a policy, such as thompson (the default), bayesucb or ucb:delta=0.01,sigma=1"
_CONTEXT_HELP = "a context's columns in the log, as in x=age,income; or none, if there is none"
_COLUMN_HELP = {
    "arm": "the column of arms (default arm)",
    "reward": "the column of rewards (default reward), or with --trials of their sums",
    "trials": "for totals: the column that counts the rounds",
    "mean": "for totals: the column of means, in place of sums",
    "sd": "for totals: the column of standard deviations",
    "time": "the column of times: timestamps, or numbers that count periods",
}
_ID_HELP = "the columns that tell rows apart: a row whose id is known amends the earlier one"
_LOGS_HELP = "without ids: whether each log has only new rounds, or all rounds so far"
_TOLERANCE_HELP = "the expected loss per round, in the reward's units, under which to stop"
_REPEATED: dict[str, Any] = {"action": "append", "default": []}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"bayesbandit: error: {printable(message)}. See {self.prog} --help.\n")


def printable(text: object) -> str:
    """The text on one line, with nothing in it that a terminal would act on."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="bayesbandit", description="Bayesian bandits from any PyMC model.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    commands.add_parser("models", help="list the catalogue")

    run = commands.add_parser("run", help="play a model in a simulated world").add_argument
    run("model", metavar="MODEL", nargs="?", default="hierarchical", help=_MODEL_HELP)
    run("--arms", type=int, default=5, help="how many arms (default 5)")
    run("--horizon", type=int, default=1000, help="how many rounds (default 1000)")
    run("--world", metavar="MODEL", help="draw the world from this model's prior")
    run("--world-set", **_REPEATED, metavar="NAME=VALUE", help="as --set, for the world")
    run("--policy", action="extend", nargs="+", help=f"{_POLICY_HELP}; name several to compare")
    run("--replications", type=int, default=1, help="run a study of this many")
    run("--workers", type=int, default=1, help="processes for the study")
    run("--output", metavar="FILE.nc", help="write the study as netCDF")
    run("--no-progress", action="store_true", help="hide the progress bar")

    purpose = "report on a real log, and split the next traffic"
    advise = commands.add_parser("advise", help=purpose).add_argument
    advise("model", metavar="MODEL", help=f"{_MODEL_HELP}, or a Bambi formula")
    advise("files", metavar="LOG", nargs="*", help="CSV (or .gz), TSV, Parquet or xlsx files")
    advise("--state", metavar="FILE.nc", help="add the logs to this file; safe to retry")
    advise("--family", help="with a formula: Bambi's family, such as bernoulli")
    for name, text in _COLUMN_HELP.items():
        advise(f"--{name}", metavar="COLUMN", help=text)
    advise("--id", metavar="COLUMN[,COLUMN]", help=_ID_HELP)
    advise("--period", metavar="LENGTH", help="what timestamps are cut into (default 1D)")
    advise("--logs", choices=["new", "cumulative"], help=_LOGS_HELP)
    advise("--outcome", **_REPEATED, metavar="NAME[=COLUMN]", help="one of several outcomes")
    advise("--by", **_REPEATED, metavar="NAME[=COLUMN]", help="decide for each segment")
    advise("--control", metavar="ARM", help="report the lift over this arm")
    advise("--retire", **_REPEATED, metavar="ARM", help="play it no more, but keep its data")
    advise("--minimize", action="store_true", help="lower is better, as for a cost")
    advise("--policy", help=_POLICY_HELP)
    advise("--min-share", type=float, metavar="SHARE", help="the least traffic that any arm gets")
    advise("--no-check-sums", action="store_true", help="accept rows that are the sums of others")

    for option in (run, advise):
        option("--set", **_REPEATED, metavar="NAME=VALUE", help="an argument of MODEL's function")
        option("--context", **_REPEATED, metavar="NAME=COLUMNS", help=_CONTEXT_HELP)
        option("--tolerance", type=float, metavar="LOSS", help=_TOLERANCE_HELP)
        option(
            "--inference",
            choices=["auto", "conjugate", "quadrature", "mcmc", "laplace"],
            default="auto",
        )
        option("--seed", type=int, help="makes the output repeatable")
        option("--json", action="store_true", help="print the report for programs")
        option("--report", metavar="FILE.html", help="also write a self-contained page")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments, rest = parser.parse_known_args(argv)
    # Logs may follow options, where argparse has stopped looking for them.
    if unknown := [word for word in rest if arguments.command != "advise" or word.startswith("-")]:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    arguments.files = [*getattr(arguments, "files", ()), *rest]
    try:
        from bayesbandit.cli import commands

        # The report has Greek letters, which a Windows pipe's default encoding lacks.
        sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
        print(getattr(commands, arguments.command)(arguments), flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (ValueError, TypeError, OSError) as error:
        print(f"bayesbandit: error: {printable(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
