"""The part of a state that says how a run got to its place, as JSON values. See docs/state.md.

Readers raise TypeError or ValueError for anything that a writer cannot have made.
"""

import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from seekloader.errors import MAX_COUNT, whole_number
from seekloader.orders.edits import MAX_EXCLUDED, Exclusion, Growth
from seekloader.orders.queue import NO_BACKLOG, Backlog
from seekloader.state.commits import Dealt
from seekloader.state.history import Place

COURSE = ("edits", "revisions", "backlogs", "listing")
"""The fields that `write_course` may return."""


class Listing(NamedTuple):
    """Whose rows a backlog holds, so that the states of several ranks can be joined."""

    frontier: int
    """The first step that lies ahead of the cursor. Earlier ones are listed, or committed."""
    carried: int
    """Rows at the backlog's end that are from none of these steps."""
    rank: int | None
    """Who saved it, if single rows were committed: nothing is known of the other ranks' then."""
    steps: dict[int, Dealt]


def with_rows(
    place: Place, listing: Listing | None, convert: Callable[[Any], Any]
) -> tuple[Place, Listing | None]:
    """The same, with `convert` applied to each list of indices."""

    def converted(backlog: Backlog) -> Backlog:
        return (
            backlog._replace(rows=tuple(convert(list(backlog.rows)))) if backlog.rows else backlog
        )

    history = tuple(one._replace(backlog=converted(one.backlog)) for one in place.history)
    if listing is not None:
        steps = {
            n: step._replace(rank_slices=convert(step.rank_slices))
            for n, step in listing.steps.items()
        }
        listing = listing._replace(steps=steps)
    return place._replace(history=history, backlog=converted(place.backlog)), listing


def fingerprint(place: Place) -> int:
    """Equal on ranks that have the same edits and backlog."""
    parts = [_write_edit(edit) for edit in place.edits]
    return zlib.crc32(repr((parts, place.backlog)).encode()) if parts or place.backlog.rows else 0


def write_course(place: Place, listing: Listing | None) -> dict[str, Any]:
    """What the cursor and the records' first fields do not tell. Empty for most runs."""
    backlogs = {record.step: record.backlog for record in place.history}
    backlogs[place.step] = place.backlog
    found = {
        "edits": [_write_edit(edit) for edit in place.edits],
        "revisions": [record.revision for record in place.history] if place.edits else [],
        "backlogs": [[step, *backlog] for step, backlog in backlogs.items() if backlog.rows],
        "listing": listing and [*listing[:3], [[n, *step] for n, step in listing.steps.items()]],
    }
    return {name: value for name, value in found.items() if value}


def read_course(place: Place, saved: dict[str, Any]) -> tuple[Place, Listing | None]:
    """`place` with what `write_course` returned."""
    edits = tuple(_read_edit(edit) for edit in saved.get("edits", ()))
    revisions = saved.get("revisions", [0] * len(place.history))
    _expect(revisions == sorted(revisions) and revisions[-1:] in ([], [len(edits)]))
    backlogs = {step: _read_backlog(*rest) for step, *rest in saved.get("backlogs", ())}
    history = tuple(
        record._replace(
            backlog=backlogs.get(record.step, NO_BACKLOG), revision=whole_number("", revision)
        )
        for record, revision in zip(place.history, revisions, strict=True)
    )
    backlog = backlogs.get(place.step, NO_BACKLOG)
    place = place._replace(history=history, backlog=backlog, edits=edits)
    return place, _read_listing(backlog, *saved["listing"]) if "listing" in saved else None


def _write_edit(edit: Exclusion | Growth) -> dict[str, Any]:
    if isinstance(edit, Growth):
        return {"appended": edit}
    return {"excluded": np.diff(edit.rows, prepend=0).tolist()}


def _read_edit(saved: Any) -> Exclusion | Growth:
    ((kind, values),) = dict(saved).items()
    if kind == "appended":
        return Growth(*(whole_number("", value) for value in values))
    _expect(kind == "excluded" and 0 < len(values) <= MAX_EXCLUDED)
    _expect(set(map(type, values)) == {int} and values[0] >= 0 and sum(values) <= MAX_COUNT)
    _expect(min(values[1:], default=1) > 0)
    return Exclusion(np.cumsum(np.array(values, dtype=np.int64)))


def _read_backlog(rows: Any, sizes: Any) -> Backlog:
    sizes = tuple(whole_number("", size, 1) for size in sizes)
    _expect(isinstance(rows, list) and sum(sizes) in (0, len(rows)))
    return Backlog(tuple(rows), sizes)


def _read_listing(backlog: Backlog, frontier: Any, carried: Any, rank: Any, steps: Any) -> Listing:
    for _, rank_slices, _, _ in steps:
        _expect(
            isinstance(rank_slices, list)
            and all(isinstance(rank_slice, list) for rank_slice in rank_slices)
        )
    return Listing(
        whole_number("", frontier),
        whole_number("", carried, 0, len(backlog.rows)),
        None if rank is None else whole_number("", rank),
        {whole_number("", number): Dealt(*step) for number, *step in steps},
    )


def _expect(sound: bool) -> None:
    if not sound:
        raise ValueError
