"""Judging the probe's traces: `same-noise`."""

from collections.abc import Callable, Hashable, Iterator
from itertools import combinations

from seekloader.tools.audit.baseline import Baseline
from seekloader.tools.audit.drive import rows_of
from seekloader.tools.audit.exactness import listed, seeding_fix
from seekloader.tools.audit.probe import GLOBAL, Trace
from seekloader.tools.audit.report import Finding
from seekloader.tools.audit.tally import examples

_MOST_JOLTS = 4
_LEAVE_RNG = "Leave rng=None out, and the loader seeds each batch by its place."
Pair = tuple[Trace, Trace]


def judge_noise(
    base: Baseline, traces: list[Trace], makes_noise: Callable[[str], bool]
) -> Finding | None:
    """Find processes in which a generator went through the same states, and changed values.

    `makes_noise` tries that for a stream's generator, which may decide the order and no more.
    """
    if error := next((trace.error for trace in traces if trace.error), None):
        base.notes.append(f"`same-noise` was not checked. Reading a batch again raised {error}")
        return None
    ranks = {run.rank for run in base.runs}
    traces = [t for t in traces if t.rank in ranks and (t.values is None or len(set(t.values)) > 1)]
    within = list(_pairs(traces, lambda trace: trace.rank))
    names = _shared(base, within)
    if base.facts.stream:
        names = [name for name in names[:_MOST_JOLTS] if makes_noise(name)]
    if not names:
        base.notes += _doubts(base, traces, within)
        return None

    alike = [pair for pair in within if set(_shared(base, [pair])) & set(names)]
    workers = {t.worker for pair in alike if pair[0].epoch == pair[1].epoch for t in pair}
    by_epoch = any(one.epoch != other.epoch for one, other in alike)
    harms = [f"{len(workers)} workers repeat each other's noise"] * bool(workers)
    harms += ["the new workers of epoch 1 repeat the noise of epoch 0"] * by_epoch
    summary = f"{', and '.join(harms)}: they draw the same random numbers."
    ours = base.facts.library == "seekloader"
    if owned := [name for name in names if name not in GLOBAL]:
        cause = f"Workers start with equal copies of a generator: {listed(owned)}."
        fix = (
            _LEAVE_RNG
            if ours and not base.facts.seeds_noise
            else seeding_fix(ours, base.facts.stream)
        )
    else:
        cause = f"Workers seed {' and '.join(names)} alike, most often in worker_init_fn."
        fix = "Remove that seeding, or seed from get_worker_info().seed, which always differs."
    counts = {"workers": len(workers), "epochs": 1 + by_epoch, "generators": len(names)}
    rows = examples(rows_of(base.runs[0].epochs[0]))
    return Finding("same-noise", summary[0].upper() + summary[1:], counts, rows, cause, fix)


def _doubts(base: Baseline, traces: list[Trace], within: list[Pair]) -> Iterator[str]:
    """Repeats that may well be meant."""
    if base.facts.stream:
        return
    if any(one.values == other.values and not one.moved for one, other in within):
        yield (
            "Rows change from one read to the next, and alike in all workers, but no generator of "
            "random, NumPy or torch moves. If that is noise, workers repeat it: seed its source."
        )
    if names := _shared(base, list(_pairs(traces, lambda trace: (trace.epoch, trace.worker)))):
        owned = [name for name in names if name not in GLOBAL]
        fix = "Add the rank to its seed."
        if owned and base.facts.library == "seekloader":
            fix = _LEAVE_RNG
        yield f"The ranks draw the same noise, each for its own rows, from {listed(names)}. {fix}"


def _pairs(traces: list[Trace], group: Callable[[Trace], Hashable]) -> Iterator[Pair]:
    return ((one, other) for one, other in combinations(traces, 2) if group(one) == group(other))


def _shared(base: Baseline, pairs: list[Pair]) -> list[str]:
    """The generators that went the same way in both traces of some pair."""
    # The probe runs in a first reading, which our loader discards if it draws from any of these.
    seeded = base.facts.seeds_noise and not base.facts.stream
    found = (
        name
        for one, other in pairs
        for name, states in one.moved.items()
        if other.moved.get(name) == states and (name in GLOBAL or not seeded)
    )
    return list(dict.fromkeys(found))
