"""Judging the unbroken run: `duplicated`, `missing`, `uneven-steps` and `same-order`."""

from collections import Counter

from seekloader.tools.audit.baseline import (
    LEAST_SHUFFLE,
    Baseline,
    examples,
    flatten,
    rows_by_rank,
    same_order,
    steps_of,
    steps_within,
)
from seekloader.tools.audit.report import Finding
from seekloader.tools.audit.runs import rows_of

_UNREADABLE = (
    "Most likely rows could not be read, and max_errors had others stand in for them.",
    "Repair them. With max_errors=0, the error names each.",
)


def judge_epochs(baseline: Baseline) -> list[Finding]:
    found = (_duplicated(baseline), _missing(baseline), _uneven(baseline), _same_order(baseline))
    return [finding for finding in found if finding is not None]


def _duplicated(baseline: Baseline) -> Finding | None:
    epoch = next((n for n, found in enumerate(baseline.row_counts) if found.repeated), None)
    if epoch is None:
        return None
    facts, steps, ours = baseline.facts, baseline.epochs[epoch], baseline.facts.is_ours
    repeated, lap = baseline.row_counts[epoch].repeated, baseline.lap
    # Later laps may well give a row to another rank.
    parts = rows_by_rank(steps if lap is None else steps_within(steps, lap // 2) or steps[:1])
    holders = Counter(row for part in parts for row in set(part))
    shared = sum(holders[row] > 1 for row in repeated)
    padded = any(len(set(part)) == len(part) for part in parts)  # The longest has no repeats.
    if baseline.coverage == "repeats" and lap is None:
        cause = "Ranks draw the very same samples: their samplers share a seed."
        fix = "Use seekloader.DataLoader with shard=True, which splits one sequence of draws."
        if ours:
            fix = "Pass shard=True, and the loader splits one sequence of draws over the ranks."
    elif facts.replaces and baseline.row_counts[epoch].lost:
        cause, fix = _UNREADABLE
    elif not shared and facts.stream and ours and padded and lap is None:
        cause = "The ranks' streams differ in length, and the shorter repeat to keep in step."
        fix = "Give the ranks equal parts, or let the loader split one stream (shard=True)."
    elif not shared and facts.stream and facts.workers > 1:
        cause = f"Each of the {facts.workers} workers reads the whole stream."
        fix = "Split the stream by torch.utils.data.get_worker_info(), or use one worker."
    elif not shared and lap is not None:
        cause = "Some rank's part is so small that it begins again long before the others."
        fix = "Give the ranks equal parts."
    elif (ours or facts.ranks is None) and shared >= 0.9 * len(holders):
        cause = f"Nothing splits the data: every rank reads all that {facts.ordered_by} gives."
        fix = (
            "Split the stream by rank, or use seekloader.DataLoader with shard=True."
            if facts.stream
            else "Use seekloader.DataLoader with shard=True, or a DistributedSampler."
        )
        if ours:
            fix = (
                "Pass shard=True, and no topology but that of the real data ranks. If every rank "
                "is meant to read everything, check the loader on one rank."
            )
    else:
        cause = (
            "The ranks' parts overlap. Most often each rank shuffles with a seed of its own "
            "before it takes its part, or is given a wrong rank or world size."
        )
        fix = (
            "Give all ranks one seed and their real rank, or use seekloader.DataLoader with "
            "shard=True."
        )
        if ours:
            fix = (
                "Build the same dataset, in the same order, on every rank, and let the loader "
                "alone split it: pass shard=True, and no seed= or the same one on all ranks."
            )
    when = f"epoch {epoch}" if lap is None else f"the first lap of epoch {epoch}"
    where = f"{shared} of them on several ranks" if shared else "each within one rank"
    most = len(flatten(steps)) if lap is None else max(lap, repeated.total())
    summary = (
        f"{len(repeated)} rows come more than once in {when}, {where}: "
        f"{repeated.total()} of its {most} samples are repeats."
    )
    counts = {"rows": len(repeated), "repeats": repeated.total(), "on_several_ranks": shared}
    return Finding("duplicated", summary, counts, examples(repeated), cause, fix)


def _missing(baseline: Baseline) -> Finding | None:
    epoch = next((n for n, found in enumerate(baseline.row_counts) if found.lost), None)
    if epoch is None:
        return None
    facts, found, alone = baseline.facts, baseline.row_counts[epoch], baseline.alone
    lost = found.lost.total()
    total = len(baseline.lap_rows) or (baseline.expected or found.lost).total()
    fix = "Leave the split to seekloader.DataLoader with shard=True."
    if ours := facts.is_ours:
        fix = "Split the data once: pass shard=False if the sampler or dataset does it already."
    if problem := next((p for p in facts.problems if p.startswith("sharded")), None):
        cause, _, fix = (problem[0].upper() + problem[1:]).partition(". ")
        cause += "."
    elif facts.replaces:
        cause, fix = _UNREADABLE
    elif found.repeated:
        cause = "Where the ranks' parts overlap, other rows are in no part."
        fix = "The same as for `duplicated`."
    elif baseline.id_scheme != "index" and facts.ranks is not None:
        cause = f"Sharded twice: each rank has its own dataset, and {facts.ordered_by} splits that."
        fix = "Give every rank the whole dataset, or do not split it again (shard=False)."
    elif alone and alone.epochs and set(found.lost).isdisjoint(rows_of(alone.epochs[0])):
        cause = f"{facts.ordered_by} leaves these rows out on one rank too."
        fix = "Make it yield every row. If it filters on purpose, say so with a Subset."
    elif lost < len(baseline.runs) and not facts.stream:
        cause = "The rows that the ranks cannot share equally are cut off, with no drop_last."
    elif facts.stream and ours and facts.drops_batch:
        cause = "The ranks' parts of the stream differ in length, and all end with the shortest."
        fix = "Give the ranks equal parts, or let the loader split the stream (shard=True)."
    else:
        cause = (
            "The ranks' parts do not add up to the data: it is split twice, or for more ranks "
            "than there are."
        )
    summary = f"{lost} of {total} rows reach no rank in epoch {epoch}."
    counts = {"lost": lost, "rows": total}
    return Finding("missing", summary, counts, examples(found.lost), cause, fix)


def _uneven(baseline: Baseline) -> Finding | None:
    for epoch in range(2):
        steps = [len(run.epochs[epoch].batches) for run in baseline.runs]
        if not any(run.epochs[epoch].whole for run in baseline.runs) and not baseline.facts.stream:
            steps = [run.facts.steps or 0 for run in baseline.runs]
        elif not baseline.whole:  # A rank that was stopped had at least one more.
            steps = [
                n + (not r.epochs[epoch].whole) for n, r in zip(steps, baseline.runs, strict=True)
            ]
        if min(steps) < max(steps):
            break
    else:
        return None
    summary = f"The ranks take {', '.join(map(str, steps))} steps in epoch {epoch}."
    cause = (
        "Their parts differ in length, and nothing pads or trims them. In training, those "
        "with more steps wait for ever at the next gradient all-reduce."
    )
    fix = "Use seekloader.DataLoader with shard=True, which keeps ranks in step."
    if baseline.facts.is_ours:
        fix = (
            'Leave tail="exact" out. If each rank has its own sampler or dataset, make them '
            "equally long, or let the loader split one (shard=True)."
        )
    extra = examples(flatten(baseline.epochs[epoch][min(steps) :]))
    counts = {"fewest": min(steps), "most": max(steps)}
    return Finding("uneven-steps", summary, counts, extra, cause, fix)


def _same_order(baseline: Baseline) -> Finding | None:
    facts, runs = baseline.facts, baseline.runs
    told = [run.without_set_epoch for run in runs if run.without_set_epoch is not None]
    if baseline.lap is not None and not baseline.whole:  # It has no second epoch, but a second lap.
        return _same_laps(baseline, baseline.lap)
    if not baseline.repeats_order:
        second = steps_of([run.epochs[1] for run in runs])
        if baseline.shuffled and same_order(second, steps_of(told)):
            baseline.notes.append(
                "The order changes only because the check called set_epoch(epoch) before "
                "each epoch. A loop that does not gets the same order every time."
            )
        return None
    if told:
        cause = f"set_epoch() was called, but the order of {facts.ordered_by} does not follow it."
    else:
        cause = f"{facts.ordered_by} starts each epoch from the same seed, and is told no epoch."
    fix = (
        "Seed each epoch's shuffle with the seed and the epoch, and call set_epoch() in the "
        "loop; or use seekloader.DataLoader(shuffle=True), which needs neither."
    )
    if facts.is_ours:
        fix = (
            f"Give {facts.ordered_by} a set_epoch(), which the loader calls, and seed each shuffle "
            "with the epoch; or shuffle with a global generator that you do not seed there."
        )
    if facts.shuffled is None:
        fix += f" If the order is fixed on purpose, give {facts.ordered_by} `shuffle = False`."
    rows = flatten(baseline.epochs[1])
    summary = f"Epoch 1 has the same shuffled order as epoch 0, in all {len(rows)} samples read."
    return Finding("same-order", summary, {"samples": len(rows)}, rows[:5], cause, fix)


def _same_laps(baseline: Baseline, lap: int) -> Finding | None:
    assert baseline.alone is not None
    rows, facts = rows_of(baseline.alone.epochs[0]), baseline.facts
    second = rows[lap : 2 * lap]
    if not baseline.shuffled or len(second) < LEAST_SHUFFLE or second != rows[: len(second)]:
        return None
    summary = f"Each lap of {lap} rows has the same shuffled order as the first."
    cause = f"{facts.ordered_by} shuffles once and repeats the result, as itertools.cycle does."
    fix = "Shuffle anew for each lap."
    if facts.shuffled is None:
        fix += f" If the order is fixed on purpose, give {facts.ordered_by} `shuffle = False`."
    return Finding("same-order", summary, {"samples": len(second)}, rows[:5], cause, fix)
