"""The `seekloader` command. Each subcommand is imported on use, so that --help needs no torch."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from seekloader.tools.cli.text import fail, plain

if TYPE_CHECKING:
    from seekloader.tools.audit.report import Report

_STYLES = {
    "title": "bold",
    "good": "bold green",
    "bad": "bold red",
    "warning": "yellow",
    "note": "dim",
}


def main(argv: Sequence[str] | None = None) -> int:
    try:
        arguments = _parser().parse_args(argv)
    except SystemExit as stop:  # argparse has printed the help, the version or a usage error
        return int(stop.code or 0)
    try:
        return int(arguments.run(arguments))
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `seekloader inspect ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 141


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(plain(message))  # It may quote the arguments as they are.


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="seekloader", description="See which samples a PyTorch training run really gets."
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    demo = commands.add_parser(
        "demo",
        help="kill a training run and resume it on other ranks",
        description="Train a small language model, kill it in mid-epoch on 2 ranks, resume it on "
        "3, and compare the result with an unbroken run.",
    )
    demo.add_argument(
        "text_file",
        nargs="?",
        type=Path,
        metavar="TEXT_FILE",
        help="the text to train on (default: Python's own help text)",
    )
    demo.set_defaults(run=_demo)

    check = commands.add_parser(
        "check",
        help="run any loader on real ranks, and find repeated and lost samples",
        description="Run a loader on gloo ranks on CPU, cut it and resume it, and report faults.",
        epilog="Exit status: 0 if the loader is sound, 1 on findings, 2 if it cannot be checked.",
    )
    _add_check_arguments(check)
    check.set_defaults(run=_check)

    inspect = commands.add_parser(
        "inspect",
        help="show the loader state in a checkpoint, and the rows of any step",
        description="Show the seekloader states in a checkpoint, without running any code in it.",
        epilog="Exit status: 0, or 1 if the step's rows cannot be listed, or 2 on a bad file.",
    )
    inspect.add_argument(
        "path", type=Path, metavar="PATH", help="a JSON or torch.save file, or a checkpoint folder"
    )
    inspect.add_argument(
        "--step", type=_count, metavar="N", help="list the rows of this loader step (from 0)"
    )
    inspect.add_argument("--json", action="store_true", help="print JSON")
    inspect.set_defaults(run=_inspect)
    return parser


def _add_check_arguments(check: argparse.ArgumentParser) -> None:
    add = check.add_argument
    add(
        "factory", metavar="MODULE:FACTORY", help="a function of no arguments that returns a loader"
    )
    add("--ranks", type=_count, default=2, metavar="N", help="how many ranks to run (default: 2)")
    add(
        "--resume-ranks",
        type=_count,
        metavar="N",
        help="also resume on this many (default: one more than --ranks, unless that is 1)",
    )
    add("--key", metavar="MODULE:FUNCTION", help="returns a sample's id; streams need one")
    add("--max-steps", type=_count, metavar="N", help="read at most this many steps of an epoch")
    add(
        "--no-set-epoch",
        dest="set_epoch",
        action="store_false",
        help="drive the loader like a loop that never calls set_epoch",
    )
    add(
        "--timeout",
        type=float,
        default=60,
        metavar="SECONDS",
        help="give up after this long without progress (default: 60)",
    )
    add("--json", action="store_true", help="print JSON")


def _count(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) <= 18):
        raise argparse.ArgumentTypeError(f"expected a whole number below 10^18, not {text[:40]!r}")
    return int(text)


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version

        print(f"seekloader {version('seekloader')}")
        parser.exit()


def _demo(arguments: argparse.Namespace) -> int:
    from seekloader.tools.cli.demo import run

    return run(arguments.text_file)


def _inspect(arguments: argparse.Namespace) -> int:
    from seekloader.tools.cli.inspect import run

    return run(arguments)


def _check(arguments: argparse.Namespace) -> int:
    from seekloader.tools.audit.check import CheckError, check_loader

    try:
        report = check_loader(
            arguments.factory,
            ranks=arguments.ranks,
            resume_ranks=arguments.resume_ranks,
            key=arguments.key,
            max_steps=arguments.max_steps,
            set_epoch=arguments.set_epoch,
            timeout=arguments.timeout,
            progress=_show_status,
        )
    except (CheckError, ValueError) as error:
        _show_status("")
        if arguments.json:
            print(json.dumps({"ok": False, "findings": [], "error": str(error)}))
        return fail("check", error, lines=True)
    _show_status("")
    if arguments.json:
        print(json.dumps(report.to_dict()))
    else:
        _print_report(report)
    return int(not report.ok)


def _show_status(doing: str) -> None:
    """One line on a terminal's stderr. Rich's would start a thread, and ranks are forked."""
    if sys.stderr.isatty():
        print(f"\r{plain(doing)[:78]}\x1b[K", end="", file=sys.stderr, flush=True)


def _print_report(report: "Report") -> None:
    from rich.console import Console
    from rich.text import Text

    from seekloader.tools.audit.baseline import BOTH, LOST, ONCE, REPEATED
    from seekloader.tools.audit.report import lines

    console = Console(soft_wrap=True)
    colours = {ONCE: "green", REPEATED: "bold yellow", LOST: "bold red", BOTH: "bold magenta"}
    for style, line in lines(report, min(console.width, 100)):
        text = Text(plain(line), _STYLES.get(style, ""))
        if style == "map":
            text = Text.assemble(*((cell, colours.get(cell, "")) for cell in line))
        console.print(text)
