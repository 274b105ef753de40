"""How a state's fields are written under its keys, with a checksum. See docs/state.md.

torch.distributed.checkpoint loads only the keys that a fresh state has, fails on one that the
checkpoint lacks, and takes each key from a rank of its own choice. So the set of keys never
changes, and one of them holds all that a load relies on. The others are there to be read by people.
"""

import json
import zlib
from collections.abc import Mapping
from typing import Any

from seekloader.errors import StateError, damaged, show

FORMAT, VERSION = "seekloader", 3
KEYS = (
    *("format", "version", "order", "size", "params", "seed"),
    *("epoch", "position", "step", "history", "extra", "borrowed", "ranks"),
)
RECORD = "extra"
"""The key that holds everything."""

Fields = dict[str, Any]
"""JSON values by name. Those that most states lack are left out."""

_SHOWN = ("order", "size", "seed", "epoch", "position", "step")
_ALWAYS = (*_SHOWN, "params", "history")
_BLANK = dict.fromkeys(KEYS, "") | {"format": FORMAT, "version": VERSION}


def seal(fields: Fields) -> dict[str, Any]:
    others = {name: fields[name] for name in sorted(fields) if name not in _ALWAYS}
    text = json.dumps([*(fields[name] for name in _ALWAYS), others], separators=(",", ":"))[1:]
    return _around(fields) | {RECORD: f"[{_checksum(text)},{text}"}


def unseal(saved: Mapping[str, Any]) -> Fields:
    """The fields that were sealed, if no value has changed since."""
    check_keys(saved)
    if not isinstance(record := saved[RECORD], str):
        raise damaged(f"{RECORD} is {show(record)}, not JSON text")
    checksum, _, text = record.partition(",")
    if checksum != f"[{_checksum(text)}":
        raise damaged("its checksum does not match, so it has been changed or cut short")
    try:
        *values, others = json.loads(f"[{text}")
        fields = {**others, **dict(zip(_ALWAYS, values, strict=True))}
    except (TypeError, ValueError, RecursionError):
        raise damaged(f"{RECORD} is {show(record)}") from None
    for key, value in _around(fields).items():
        if key != RECORD and (type(saved[key]) is not type(value) or saved[key] != value):
            raise StateError(
                f"This state is damaged: {key} is {show(saved[key])}, but was saved as "
                f"{show(value)}. If it was edited, load it as it was, and move the loader with "
                "seek(). If it comes from torch.distributed.checkpoint, which takes each key from "
                "a rank of its own choice, the ranks' states differed: load an earlier "
                "checkpoint, and save loader.gather_state() from now on."
            )
    return fields


def check_keys(saved: Mapping[str, Any]) -> None:
    if odd := set(saved) ^ set(KEYS):
        raise damaged(f"the keys {show(sorted(map(str, odd)))} are missing or unknown")


def _around(fields: Fields) -> dict[str, Any]:
    return _BLANK | {name: fields[name] for name in _SHOWN}


def _checksum(text: str) -> int:
    return zlib.crc32(text.encode(errors="surrogatepass"))
