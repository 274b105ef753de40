"""`seekloader inspect`."""

import argparse
import json
import reprlib
import textwrap
from collections.abc import Iterator
from typing import Any

from seekloader.errors import StateError, damaged, whole_number
from seekloader.orders.edits import Growth, excluded
from seekloader.orders.mixture import MixtureOrder
from seekloader.state.catalog import rebuild_order
from seekloader.state.format import SHARDED, State, decode
from seekloader.state.history import Record
from seekloader.tools.cli.accumulation import optimizer_steps
from seekloader.tools.cli.checkpoints import StoredState, find_states
from seekloader.tools.cli.steps import Unknown, check_place, rows_at
from seekloader.tools.cli.text import fail, plain

_LABEL, _WIDTH, _SHOWN_ROWS = 11, 100, 20


def run(arguments: argparse.Namespace) -> int:
    try:
        found, problems = find_states(arguments.path)
    except ValueError as error:
        return fail("inspect", error)
    entries: list[dict[str, Any]] = []
    damage, known = [], set[str]()
    for one in found:
        try:
            state = decode(one.saved)
            # Ranks and frameworks save one state in several places.
            if (text := json.dumps(one.saved, sort_keys=True)) not in known:
                entries.append(_entry(one, state, arguments.step))
                known.add(text)
        except StateError as error:
            damage.append(f"{one.where}: {error}")
        except (ArithmeticError, MemoryError, RuntimeError, ValueError) as error:
            damage.append(f"{one.where}: This state's numbers describe no run ({error!r}).")
    if not entries:
        return fail("inspect", damage[0])
    entries.sort(key=lambda entry: -entry["steps"])
    if arguments.json:
        print(json.dumps({**entries[0], "states": entries, "unreadable": damage + problems}))
    else:
        blocks = ["\n".join(_lines(entry)) for entry in entries]
        print("\n\n".join([*blocks, *(f"warning: {plain(text)}" for text in damage + problems)]))
    return int(arguments.step is not None and entries[0]["indices"] is None)


def _entry(found: StoredState, state: State, step: int | None) -> dict[str, Any]:
    check_place(state)
    place = state.place
    borrowed = state.borrowed.get("epoch") if isinstance(state.borrowed, dict) else None
    entry = {
        "where": found.where,
        "version": found.saved["version"],
        "order": state.identity.kind,
        "size": state.identity.size,
        "params": state.identity.params,
        "seed": state.seed,
        "split": state.split,
        "epoch": place.epoch,
        "position": place.position,
        "steps": place.step,
        "layouts": [_layout(record) for record in place.history],
        "borrowed_epoch": borrowed if type(borrowed) is int else None,
        "optimizer_steps": optimizer_steps(found, state),
        "open": list(place.backlog.rows),
        "appended": _appended(state),
        "excluded": excluded(place.edits).tolist(),
    }
    if state.identity.kind == SHARDED:
        entry |= _lanes(state)
    if step is None:
        return entry
    try:
        epoch, position, indices = rows_at(state, step)
    except Unknown as why:
        return {**entry, "step": step, "indices": None, "why": str(why)}
    return {
        **entry,
        "step": step,
        "step_epoch": epoch,
        "step_position": position,
        "indices": indices,
    }


def _appended(state: State) -> list[dict[str, int]]:
    """How many rows were added, and where the run stood."""
    order, found = rebuild_order(state), []
    if isinstance(order, MixtureOrder):
        sizes = list(order.sizes)
        for source, count, size in reversed(order.past.sizes):
            found.append({"rows": sizes[source] - size, "source": source, "consumed": count})
            sizes[source] = size
    size = state.identity.size
    for edit in reversed(state.place.edits):
        if isinstance(edit, Growth):
            found.append({"rows": size - edit.size, "epoch": edit.epoch, "position": edit.position})
            size = edit.size
    return found[::-1]


def _lanes(state: State) -> dict[str, Any]:
    try:
        return {
            "lanes": whole_number("lanes", state.extra["lanes"], 1),
            "ranks_held": len(state.ranks),
            "ranks_saved": max(entry["world_size"] for entry in state.ranks),
            "consumed": [sum(counts) for counts in state.extra.get("counts", ())] or None,
        }
    except (KeyError, TypeError, ValueError) as error:
        raise damaged("its lanes cannot be read") from error


def _layout(record: Record) -> dict[str, Any]:
    batch_size, world_size = record.layout[:2]
    return {
        "step": record.step,
        "epoch": record.epoch,
        "position": record.position,
        "world_size": world_size,
        "batch_size": batch_size or None,
        "global_batch": batch_size * world_size or None,
        "drop_last": record.layout.drop_last,
    }


def _lines(entry: dict[str, Any]) -> Iterator[str]:
    def row(label: str, text: object) -> Iterator[str]:
        for line in textwrap.wrap(plain(text), _WIDTH - _LABEL, break_on_hyphens=False):
            yield f"{label:<{_LABEL}}{line}"
            label = ""

    yield plain(entry["where"])
    shown = list(entry["params"].items())[:8]
    params = "".join(f", {name[:40]}={reprlib.repr(value)}" for name, value in shown)
    unit = "shards" if "lanes" in entry else "rows"
    yield from row("order", f"{entry['order'][:80]}, {entry['size']} {unit}{params}")
    if "lanes" in entry:
        held, saved = entry["ranks_held"], entry["ranks_saved"]
        alone = "; alone, it resumes the others' lanes by replay" if held < saved else ""
        yield from row(
            "lanes", f"{entry['lanes']}, with places from {held} of {saved} rank(s){alone}"
        )
        if entry["consumed"]:
            yield from row("consumed", f"{reprlib.repr(entry['consumed'])} samples, by source")
    if entry["borrowed_epoch"] is not None:
        yield from row(
            "", f"epoch {entry['borrowed_epoch']} runs in the order of the loader that began it"
        )
    yield from row("seed", entry["seed"])
    yield from row("epoch", entry["epoch"])
    yield from row("position", entry["position"])
    yield from row("steps", f"{entry['steps']} taken")
    for number, layout in enumerate(entry["layouts"]):
        yield from row("" if number else "layouts", _layout_text(layout))
    if entry["open"]:
        yield from row("open", f"{_rows_text(entry['open'])}; they come first")
    for number, growth in enumerate(entry["appended"]):
        yield from row("" if number else "appended", _growth_text(growth))
    if entry["excluded"]:
        yield from row("excluded", _rows_text(entry["excluded"]))
    yield from row("optimizer", entry["optimizer_steps"])
    if "step" not in entry:
        return
    step = entry["step"]
    yield ""
    if entry["indices"] is None:
        yield f"The rows of step {step} cannot be listed. {plain(entry['why'])}"
        return
    future = "" if step < entry["steps"] else ", if the run goes on as it is"
    yield (
        f"Step {step}: {len(entry['indices'])} rows, from position {entry['step_position']} of "
        f"epoch {entry['step_epoch']}{future}"
    )
    rows = list(map(str, entry["indices"]))
    yield from (" ".join(rows[start : start + 10]) for start in range(0, len(rows), 10))


def _rows_text(rows: list[Any]) -> str:
    more = " ... (--json lists all)" if len(rows) > _SHOWN_ROWS else ""
    return f"{len(rows)} row(s): {' '.join(map(reprlib.repr, rows[:_SHOWN_ROWS]))}{more}"


def _growth_text(growth: dict[str, int]) -> str:
    if "source" in growth:
        return "{rows} row(s) to source {source}, after {consumed} of its samples".format(**growth)
    return "{rows} row(s) at epoch {epoch}, position {position}".format(**growth)


def _layout_text(layout: dict[str, Any]) -> str:
    ranks, size = layout["world_size"], layout["batch_size"]
    batches = f"{size} = global batch {ranks * size}" if size else "the sampler's batches"
    return (
        f"from step {layout['step']} (epoch {layout['epoch']}, position {layout['position']}): "
        f"{ranks} rank(s) x {batches}{', drop_last' if layout['drop_last'] else ''}"
    )
