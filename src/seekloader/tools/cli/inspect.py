"""`seekloader inspect`: what a saved state says, the rows of a step, and a framework's steps."""

import argparse
import json
import re
import reprlib
import textwrap
from collections.abc import Iterator
from typing import Any, NamedTuple

from seekloader.errors import MAX_COUNT, StateError
from seekloader.orders.dealing import count_steps
from seekloader.orders.edits import Growth, edited, excluded
from seekloader.orders.mixture import MixtureOrder
from seekloader.orders.order import NativeOrder
from seekloader.samplers.editing import check_edits
from seekloader.state.format import SHARDED, State, decode
from seekloader.state.history import Record
from seekloader.state.lookup import locate, rebuild_order
from seekloader.tools.cli.checkpoints import StoredState, fields_of, find_states, read_fields
from seekloader.tools.cli.text import fail, plain
from seekloader.validate import expect, read_int, reading

_LABEL, _WIDTH, _SHOWN_ROWS = 11, 100, 20
_END_LAYOUTS = 8  # shown from either end of a long list
_TORCH_SHUFFLE = "torch-distributed"
_MAX_TABLE = 2**28
_MAX_ROWS = 2**22
_MAX_CONTAINERS = 256
_WIDEST_WINDOW = 4096
_IN_GENERAL = (
    "Loader steps count batches, from 0. With gradient accumulation over A batches, optimizer step "
    "N (from 0) is the A loader steps from N*A on, less what the short last window of each earlier "
    "epoch lacked."
)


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
    _check_place(state)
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
        "optimizer_steps": _optimizer_steps(found, state),
        "open": place.backlog.shown(_MAX_ROWS),
        "open_count": place.backlog.size,
        "appended": _appended(state),
        "excluded": excluded(place.edits).tolist(),
    }
    if state.identity.kind == SHARDED:
        entry |= _lanes(state)
    if step is None:
        return entry
    try:
        return entry | {"step": step} | _rows_of_step(state, step)
    except _NoRows as why:
        return entry | {"step": step, "indices": None, "why": str(why)}


def _appended(state: State) -> list[dict[str, int]]:
    """How many rows were added, and where the run stood."""
    order, found = rebuild_order(state), []
    if isinstance(order, MixtureOrder):
        sizes = list(order.sizes)
        for source, count, size in reversed(order.growth.sizes):
            found.append({"rows": sizes[source] - size, "source": source, "consumed": count})
            sizes[source] = size
    size = state.identity.size
    for edit in reversed(state.place.edits):
        if isinstance(edit, Growth):
            found.append({"rows": size - edit.size, "epoch": edit.epoch, "position": edit.position})
            size = edit.size
    return found[::-1]


@reading("its lanes")
def _lanes(state: State) -> dict[str, Any]:
    return {
        "lanes": read_int("lanes", state.extra["lanes"], 1),
        "ranks_held": len(state.ranks),
        "ranks_saved": max(entry["world_size"] for entry in state.ranks),
        "consumed": [*map(sum, state.extra.get("counts", ()))] or state.extra.get("consumed"),
    }


def _layout(record: Record) -> dict[str, Any]:
    batch_size, world_size = record.layout.batch_size, record.layout.world_size
    return {
        "step": record.step,
        "epoch": record.epoch,
        "position": record.position,
        "world_size": world_size,
        "batch_size": batch_size or None,
        "global_batch": batch_size * world_size or None,
        "drop_last": record.layout.drop_last,
    }


def _table(entry: dict[str, Any]) -> Iterator[tuple[str, object]]:
    """Labels and their texts. An empty label continues the one above."""
    shown = list(entry["params"].items())[:8]
    params = "".join(f", {name[:40]}={reprlib.repr(value)}" for name, value in shown)
    unit = "shards" if "lanes" in entry else "rows"
    size = "" if entry["order"] == "stream" else f", {entry['size']} {unit}"  # It has none.
    yield "order", f"{entry['order'][:80]}{size}{params}"
    if "lanes" in entry:
        held, saved = entry["ranks_held"], entry["ranks_saved"]
        alone = "; alone, it resumes the others' lanes by replay" if held < saved else ""
        yield "lanes", f"{entry['lanes']}, with places from {held} of {saved} rank(s){alone}"
        if entry["consumed"]:
            yield "consumed", f"{reprlib.repr(entry['consumed'])} samples, by source"
    if entry["borrowed_epoch"] is not None:
        yield "", f"epoch {entry['borrowed_epoch']} runs in the order of the loader that began it"
    for label in ("seed", "epoch", "position"):
        yield label, entry[label]
    yield "steps", f"{entry['steps']} taken"
    layouts = [*map(_layout_text, entry["layouts"])]
    if (more := len(layouts) - 2 * _END_LAYOUTS) > 1:  # as after a ramp of the batch size
        layouts[_END_LAYOUTS:-_END_LAYOUTS] = [f"... {more} more, which --json lists"]
    for number, text in enumerate(layouts):
        yield "" if number else "layouts", text
    if entry["open"]:
        yield "open", f"{_rows_text(entry['open'])}; they come first"
    if untold := entry["open_count"] - len(entry["open"]):
        yield "" if entry["open"] else "open", f"{untold} row(s) that this state alone cannot list"
    for number, growth in enumerate(entry["appended"]):
        yield "" if number else "appended", _growth_text(growth)
    if entry["excluded"]:
        yield "excluded", _rows_text(entry["excluded"])
    yield "optimizer", entry["optimizer_steps"]


def _lines(entry: dict[str, Any]) -> Iterator[str]:
    yield plain(entry["where"])
    for label, text in _table(entry):
        wrapped = textwrap.wrap(plain(text), _WIDTH - _LABEL, break_on_hyphens=False)
        for number, line in enumerate(wrapped):
            yield f"{'' if number else label:<{_LABEL}}{line}"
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


class _NoRows(Exception):
    """The state is sound, but does not tell this step's rows."""


def _check_place(state: State) -> None:
    """Refuse what `decode` cannot know to be wrong without the order."""
    containers = sum(map(json.dumps(state.identity.params).count, "[{"))
    expect(containers <= _MAX_CONTAINERS, "params is nested absurdly")
    order = rebuild_order(state)
    if order is None:
        return
    for position in (state.place.position, *(record.position for record in state.place.history)):
        fault = f"position {position} is not inside an epoch of {order.length}"
        expect(position <= order.length, fault)
    sized = all(record.layout.batch_size for record in state.place.history)
    expect(order.batched or sized, "a batch size in history is 0")
    check_edits(state.place, order, order.batched)


def _rows_of_step(state: State, step: int) -> dict[str, Any]:
    order, seed, place = _order(state, step), state.seed, state.place
    try:
        found = locate(
            place, step, lambda n, revision: edited(order, seed, n, place.edits, revision)
        )
    except ValueError as error:
        raise _NoRows(str(error)) from None
    expect(found.step.size <= _MAX_ROWS, f"step {step} would hold {found.step.size} samples")
    position = found.queue.cursor(found.step.start)
    return {"step_epoch": found.epoch, "step_position": position, "indices": found.indices()}


def _order(state: State, step: int) -> NativeOrder:
    kind, size = state.identity.kind, state.identity.size
    ask = f"Build the loader as in training, load the state, and call loader.indices_at({step})."
    if kind == SHARDED:
        raise _NoRows(
            "A sharded stream's samples have no indices. Load a state from before the step, and "
            "call loader.skip() up to it."
        )
    order = rebuild_order(state)
    if (kind == _TORCH_SHUFFLE or state.borrowed is not None) and size > _MAX_TABLE:
        raise _NoRows(f"Its order takes a table of all {size} rows, too large to build here. {ask}")
    # Only these two orders need torch.
    if kind == _TORCH_SHUFFLE:
        from seekloader.samplers.custom.distributed import TorchShuffleOrder

        seed = state.extra.get("seed") if isinstance(state.extra, dict) else None
        order = TorchShuffleOrder(size, seed).restored(state.extra, 0, 0)  # type: ignore[arg-type]
    if order is None:
        raise _NoRows(f"Its order depends on data that a state does not hold. {ask}")
    if state.borrowed is not None:
        from seekloader.samplers.inherited import with_inherited

        if order.length > _MAX_TABLE:
            raise _NoRows(f"Its epochs are too long to draw again here. {ask}")
        order = with_inherited(order, state.borrowed)
    return order


class _LoggedSteps(NamedTuple):
    """What a checkpoint shows of its framework's own count."""

    owner: str
    first: int
    """The number that the log gives to the first optimizer step."""
    taken: int | None
    window: int | None = None
    """The batches that are accumulated for one."""


def _optimizer_steps(found: StoredState, state: State) -> str:
    """A rule for N, if the checkpoint's own counts bear it out; else a point to count from."""
    (owner, first, taken, window), done = _read_log(found), state.place.step
    if not taken or not done:
        return _IN_GENERAL
    counts = f"{taken} optimizer steps took {done} loader steps, which count batches from 0."
    n = "(N-1)" if first else "N"
    if done == taken:
        return f"{counts} With no accumulation, {owner} step N is loader step {n.strip('()')}."
    batches = _steady_epoch(state)
    if window is None and batches:
        windows = range(1, min(batches, _WIDEST_WINDOW) + 1)
        fitting = [
            size
            for size in windows
            if _updates(done, batches, size) == taken and done % batches % size == 0
        ]
        window = fitting[0] if len(fitting) == 1 else None
    if window and done == taken * window:
        rule = f"{owner} step N is the {window} loader steps from {n}*{window} on."
    elif window and batches and state.place.epoch and _updates(done, batches, window) == taken:
        updates = -(-batches // window)
        rule = (
            f"{owner} step N is the {window} loader steps from {n}//{updates}*{batches} + "
            f"{n}%{updates}*{window} on, or fewer at the end of an epoch of {batches}."
        )
    else:
        rule = (
            f"{owner} step {taken - 1 + first} ended with loader step {done - 1}. Count back from "
            f"there: each takes {window or 'the batches accumulated'}, or fewer at an epoch's end."
        )
    return f"{counts} With gradient accumulation, {rule}"


def _read_log(found: StoredState) -> _LoggedSteps:
    checkpoint, file = found.checkpoint, found.file
    if file.name == "trainer_state.json":
        arguments = read_fields(file.with_name("training_args.bin"))
        window = _count(arguments, "gradient_accumulation_steps")
        taken = _count(checkpoint, "stateful_callbacks", "seekloader", "global_step")
        return _LoggedSteps("Trainer's", 1, taken, window)
    if "pytorch-lightning_version" in checkpoint:
        # global_step counts each of several optimizers, but the loggers' step does not.
        taken = _count(checkpoint, "seekloader", "logged") or _count(checkpoint, "global_step")
        return _LoggedSteps("Lightning's", 0, taken)
    if verl := re.fullmatch(r"global_step_(\d{1,18})", file.absolute().parent.name):
        return _LoggedSteps("verl's", 1, int(verl[1]))
    return _LoggedSteps("optimizer", 0, None)


def _steady_epoch(state: State) -> int | None:
    """The batches of each epoch, if the run has had one layout and no jump."""
    history, order = state.place.history, rebuild_order(state)
    if len(history) != 1:
        return None
    (only,) = history
    if only.step or only.epoch or only.position or not only.layout.batch_size:
        return None
    if state.place.epoch == 0:
        return MAX_COUNT  # No epoch has ended, so its length plays no part.
    return None if order is None or state.place.edits else count_steps(order.length, only.layout)


def _updates(steps: int, batches: int, window: int) -> int:
    epochs, rest = divmod(steps, batches)
    return epochs * -(-batches // window) + -(-rest // window)


def _count(value: object, *keys: str) -> int | None:
    for key in keys:
        value = fields_of(value).get(key)
    return value if type(value) is int and 0 < value <= MAX_COUNT else None
