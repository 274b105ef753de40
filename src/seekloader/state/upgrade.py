"""States of earlier formats, taken one version at a time to today's. No other code knows of them.

Formats 1 and 2 have no checksum. Their values of varying shape are JSON text under five keys. A
step only moves values about: `decode` checks what comes out, as it does any state.
"""

import json
from collections.abc import Mapping
from typing import Any

from seekloader.errors import damaged, show
from seekloader.validate import reading

_Saved = Mapping[str, Any]
_Fields = dict[str, Any]

_IN_HISTORY = ("edits", "revisions", "backlogs", "listing", "named", "datasets")
_WIDENED = 2**32  # in a fingerprint's floats: it covers more of some row than format 1 did


def upgrade(saved: _Saved) -> _Fields:
    """The fields of a state of format 1 or 2, as today's would hold them. `saved` stays."""
    with reading(f"its layout, as format {saved['version']},"):
        return _from_2(_from_1(saved) if saved["version"] == 1 else saved)


def _from_1(saved: _Saved) -> _Saved:
    """Format 2 lets `history` be an object, with the list as one of its fields."""
    records = _loads(saved, "history", list)
    return {**saved, "version": 2, "history": json.dumps({"records": records})}


def _from_2(saved: _Saved) -> _Fields:
    history = _loads(saved, "history", list | dict)
    queue = {"records": history} if isinstance(history, list) else history
    if unknown := queue.keys() - {"records", *_IN_HISTORY}:
        raise damaged(f"history holds {show(sorted(unknown))}")
    fields = {name: saved[name] for name in ("order", "size", "seed", "epoch", "position", "step")}
    fields |= {
        "params": _loads(saved, "params", dict),
        "history": queue.pop("records"),
        "extra": _loads(saved, "extra", dict | None),
        "borrowed": _loads(saved, "borrowed", dict | None),
        "ranks": _loads(saved, "ranks", list),
        **queue,
    }
    _take_rows_out(fields)
    parts = [fields["extra"], *fields["ranks"], *(e.get("sampler") for e in fields["ranks"])]
    for part in filter(None, parts):
        part.pop("version", None)  # It told a reader of format 1 to refuse the state.
        for mark in part.get("marks", ()):
            _upgrade_mark(mark)
    return fields | _unsaid(fields)


def _take_rows_out(fields: _Fields) -> None:
    """The dataset's fingerprint was put where a reader of format 1 passed over it."""
    extra, ranks = fields["extra"], fields["ranks"]
    if extra and "rows" in extra:
        fields |= {"rows": extra.pop("rows"), "extra": extra or None}
    elif len(ranks) == 1 and set(ranks[0]) == {"rank", "world_size", "rows"}:
        fields |= {"rows": ranks[0]["rows"], "ranks": []}


def _upgrade_mark(mark: dict[str, Any]) -> None:
    """A stream's fingerprints may have covered only a part of each row, unless one says not."""
    origins = [*filter(None, (mark["origin"], mark["sequel"]))]
    prints = [mark["opening"], mark["past"], *mark["ahead"], *(origin[-1] for origin in origins)]
    sampled = bool(mark["batches"]) and all(floats < _WIDENED for _, _, floats in prints)
    mark |= {"sampled": sampled, "unseeded": bool(mark["batches"]), "failures": []}
    for origin in origins:
        origin += [0, []]  # No pass that was left early had a say in the next.


def _unsaid(fields: _Fields) -> _Fields:
    """What these formats did not record."""
    entries, dealt_to = fields["ranks"], [record[4] for record in fields["history"]]
    ranks = max([entry["world_size"] for entry in entries] or dealt_to[-1:] or [1])
    if fields["order"] == "stream":
        # A stream whose rows are dealt shows its ranks only if they may end apart. Its script has
        # had to ask for the split, though.
        shapes = (entry["shape"] for entry in entries)
        found: _Fields = {"split": any(parts == 1 or by == "kind" for _, _, parts, by in shapes)}
        for entry in entries:  # Streams that ended together were padded unasked.
            entry["pads"] = entry["in_step"]
    elif fields["order"] == "sharded":
        # Its ranks shared an epoch's tail only if shards were many.
        found = {"split": True, "extra": fields["extra"] | {"pads_apart": True}}
    else:
        # With no step on record, it was split unless its sampler did that. Nothing tells whether
        # it committed by hand, so a list of its states has to be complete.
        split = max(dealt_to) > 1 if dealt_to else not any("sampler" in e for e in entries)
        found = {"split": split, "committers": ranks}
    return found | {"draws_by_rank": True}


def _loads(saved: _Saved, key: str, expected: Any) -> Any:
    try:
        value = json.loads(saved[key])
    except (TypeError, ValueError, RecursionError):
        raise damaged(f"{key} is {show(saved[key])}, not JSON text") from None
    if not isinstance(value, expected):
        raise damaged(f"{key} is {show(value)}")
    return value
