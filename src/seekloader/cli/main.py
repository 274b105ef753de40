"""The `seekloader` command. Each subcommand is imported on use, so that --help needs no torch."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any


def main(argv: Sequence[str] | None = None) -> int:
    try:
        arguments = _parser().parse_args(argv)
    except SystemExit as stop:  # argparse has printed the help, the version or a usage error
        return int(stop.code or 0)
    try:
        return int(arguments.run(arguments))
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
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
    return parser


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version

        print(f"seekloader {version('seekloader')}")
        parser.exit()


def _demo(arguments: argparse.Namespace) -> int:
    from seekloader.cli.demo import run

    return run(arguments.text_file)
