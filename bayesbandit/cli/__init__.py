"""The command line. This module imports nothing heavy, so that --help is instant."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from bayesbandit import __version__

_MODEL_HELP = "a catalogue name, such as hierarchical, or file.py:function"
_POLICY_HELP = "a policy, such as thompson (the default), bayesucb or ucb:delta=0.01,sigma=1"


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

    run = commands.add_parser("run", help="play a model in a simulated world")
    run.add_argument("model", metavar="MODEL", nargs="?", default="hierarchical", help=_MODEL_HELP)
    run.add_argument("--arms", type=int, help="how many arms (default 5)")
    run.add_argument("--horizon", type=int, default=1000, help="how many rounds (default 1000)")
    run.add_argument("--world", metavar="MODEL", help="draw the world from this model's prior")
    run.add_argument(
        "--world-set",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="as --set, for the world",
    )
    run.add_argument(
        "--policy", action="extend", nargs="+", help=f"{_POLICY_HELP}; name several to compare"
    )
    run.add_argument("--replications", type=int, default=1, help="run a study of this many")
    run.add_argument("--workers", type=int, default=1, help="processes for the study")
    run.add_argument("--output", metavar="FILE.nc", help="write the study as netCDF")
    run.add_argument("--no-progress", action="store_true", help="hide the progress bar")

    advise = commands.add_parser("advise", help="report on a real log, and split the next traffic")
    advise.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
    advise.add_argument("log", metavar="LOG", help="a CSV (or .gz), TSV, Parquet or xlsx file")
    advise.add_argument(
        "--arm", default="arm", metavar="COLUMN", help="the column of arms (default arm)"
    )
    advise.add_argument(
        "--reward",
        default="reward",
        metavar="COLUMN",
        help="the column of rewards (default reward)",
    )
    advise.add_argument(
        "--trials", metavar="COLUMN", help="for Bernoulli totals: the column of trials"
    )
    advise.add_argument("--policy", default="thompson", help=_POLICY_HELP)
    advise.add_argument(
        "--min-share", type=float, metavar="SHARE", help="the least traffic that any arm gets"
    )
    advise.add_argument(
        "--no-check-sums", action="store_true", help="accept rows that are the sums of others"
    )

    for command in (run, advise):
        command.add_argument(
            "--set",
            action="append",
            default=[],
            metavar="NAME=VALUE",
            help="an argument of the model's function",
        )
        command.add_argument(
            "--context",
            action="append",
            default=[],
            metavar="NAME=COLUMNS",
            help="a context's columns in the log, as in x=age,income; or none, if there is none",
        )
        command.add_argument("--inference", choices=["auto", "conjugate", "mcmc"], default="auto")
        command.add_argument("--seed", type=int, help="makes the output repeatable")
        command.add_argument("--json", action="store_true", help="print the report for programs")
        command.add_argument(
            "--report", metavar="FILE.html", help="also write a self-contained page"
        )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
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
