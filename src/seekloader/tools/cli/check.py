"""`seekloader check`."""

import argparse
import json
import sys

from rich.console import Console
from rich.text import Text

from seekloader.tools.audit.launch import ImportedFunction
from seekloader.tools.cli.text import fail, plain

_STYLES = {
    "title": "bold",
    "good": "bold green",
    "bad": "bold red",
    "warning": "yellow",
    "note": "dim",
}


def run(arguments: argparse.Namespace) -> int:
    try:
        for name in filter(None, (arguments.factory, arguments.key)):
            ImportedFunction(name)
    except ValueError as error:
        return _fail(arguments, error)

    from seekloader.tools.audit.baseline import BOTH, LOST, ONCE, REPEATED
    from seekloader.tools.audit.check import CheckError, check_loader
    from seekloader.tools.audit.report import lines

    status = _Status()
    try:
        report = check_loader(
            arguments.factory,
            ranks=arguments.ranks,
            resume_ranks=arguments.resume_ranks,
            key=arguments.key,
            max_steps=arguments.max_steps,
            set_epoch=arguments.set_epoch,
            timeout=arguments.timeout,
            progress=status.show,
        )
    except (CheckError, ValueError) as error:
        status.show("")
        return _fail(arguments, error)
    status.show("")
    if arguments.json:
        print(json.dumps(report.to_dict()))
        return int(not report.ok)
    console = Console(soft_wrap=True)
    colours = {ONCE: "green", REPEATED: "bold yellow", LOST: "bold red", BOTH: "bold magenta"}
    for style, line in lines(report, min(console.width, 100)):
        text = Text(plain(line), _STYLES.get(style, ""))
        if style == "map":
            text = Text.assemble(*((cell, colours.get(cell, "")) for cell in line))
        console.print(text)
    return int(not report.ok)


def _fail(arguments: argparse.Namespace, error: Exception) -> int:
    if arguments.json:
        print(json.dumps({"ok": False, "findings": [], "error": str(error)}))
    return fail("check", error, lines=True)


class _Status:
    """One line on a terminal's stderr. Rich's would start a thread, and ranks are forked."""

    def __init__(self) -> None:
        self._shown = ""

    def show(self, doing: str) -> None:
        if doing != self._shown and sys.stderr.isatty():
            print(f"\r\x1b[K{plain(doing)[:78]}", end="", file=sys.stderr, flush=True)
        self._shown = doing
