"""What `check_loader` returns."""

import re
import textwrap
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from seekloader.tools.audit.baseline import BOTH, LEFT_OUT, LOST, ONCE, REPEATED
from seekloader.tools.audit.row_ids import RowId

FindingKind = Literal[
    "refused",
    "duplicated",
    "missing",
    "uneven-steps",
    "same-order",
    "same-noise",
    "resume",
    "augmentation",
]
LineStyle = Literal["title", "good", "bad", "text", "map", "warning", "note"]

_LEGEND = {
    ONCE: "seen once",
    REPEATED: "repeated",
    LOST: "lost",
    BOTH: "some repeated, some lost",
    LEFT_OUT: "left out by drop_last",
}
_ADVICE = re.compile(
    r"(?<=\.) (?=(If|To|For|Pass|Give|Build|Call|Use|Leave|Make|Have|Say|Save|Load|Split|Let)\b)"
)
_WIDTH, _MAP_WIDTH = 88, 64


@dataclass(frozen=True)
class Finding:
    """One fault that the check has seen happen.

    Attributes:
        kind: Such as "duplicated", "missing" or "resume".
        summary: What happened, in a sentence.
        counts: Its numbers. Their names depend on the kind.
        examples: A few of the rows concerned: dataset indices, or ids from the key.
        cause: The likeliest reason.
        fix: What to change.
        map: For "resume", the epoch that was cut, drawn like `Report.map`.
    """

    kind: FindingKind
    summary: str
    counts: dict[str, int]
    examples: list[RowId]
    cause: str
    fix: str
    map: str = ""


def cause_and_fix(message: str) -> tuple[str, str]:
    """The two parts of one of seekloader's errors."""
    advice = _ADVICE.search(message) or re.search(r"(?<=\.) ", message)
    return (message[: advice.start()], message[advice.end() :]) if advice else (message, "")


@dataclass(frozen=True, repr=False)
class Report:
    """What `check_loader` returns. It is true if the loader is sound, and prints well.

    Attributes:
        summary: What was run.
        findings: The faults. Only these make the check fail.
        notes: What was not checked and why, and what holds only if the loop plays its part.
        map: An epoch, with one character for each stretch of rows.
        warnings: The `DataWarning`s that the ranks gave, each once.

    Example::

        >>> report = seekloader.check_loader(lambda: torch.utils.data.DataLoader(range(8)))
        >>> report.ok, report.map, report.findings[0].examples
        (False, '++++++++', [0, 1, 2, 3, 4])
    """

    summary: str
    findings: list[Finding]
    notes: list[str] = field(default_factory=list)
    map: str = ""
    warnings: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Whether there is no finding."""
        return not self.findings

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        """What `seekloader check --json` prints."""
        return {"ok": self.ok, **asdict(self)}

    def __str__(self) -> str:
        return "\n".join(text for _, text in lines(self))

    __repr__ = __str__  # so that a failed `assert report.ok` shows it


def lines(report: Report, width: int = _WIDTH) -> Iterator[tuple[LineStyle, str]]:
    """The report as lines, each with what it is, for a terminal to colour."""

    def paragraph(style: LineStyle, label: str, text: str) -> Iterator[tuple[LineStyle, str]]:
        indent = " " * min(len(label), 9)
        wrapped = textwrap.wrap(
            text, width, initial_indent=label, subsequent_indent=indent, break_on_hyphens=False
        )
        return ((style, line) for line in wrapped)

    yield from paragraph("title", "", report.summary)
    yield from _map_lines(report.map)
    for finding in report.findings:
        yield "text", ""
        yield from paragraph("bad", f"{finding.kind}: ", finding.summary)
        yield from _map_lines(finding.map)
        if finding.examples:
            yield from paragraph("text", "  rows:  ", ", ".join(map(ascii, finding.examples)))
        yield from paragraph("text", "  cause: ", finding.cause)
        yield from paragraph("text", "  fix:   ", finding.fix)
    yield "text", ""
    for warning in report.warnings:
        yield from paragraph("warning", "warning: ", warning)
    for note in report.notes:
        yield from paragraph("note", "note: ", note)
    kinds = ", ".join(dict.fromkeys(finding.kind for finding in report.findings))
    if not report.ok:
        yield "bad", f"FAILED: {kinds}."
    elif report.warnings:
        yield "warning", "OK: no fault found, but the loader warned."
    else:
        yield "good", "OK: no fault found."


def _map_lines(cells: str) -> Iterator[tuple[LineStyle, str]]:
    for start in range(0, len(cells), _MAP_WIDTH):
        yield "map", f"  {cells[start : start + _MAP_WIDTH]}"
    if cells:
        shown = [mark for mark in _LEGEND if mark in cells or mark in (ONCE, REPEATED, LOST)]
        yield "note", "  " + "   ".join(f"{mark} {_LEGEND[mark]}" for mark in shown)
