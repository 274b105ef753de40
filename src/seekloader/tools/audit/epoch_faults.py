"""Judging the unbroken run: `duplicated`, `missing`, `uneven-steps` and `same-order`."""

from collections import Counter

from seekloader.tools.audit.baseline import (
    Baseline,
    examples,
    flatten,
    same_order,
    steps_of,
    steps_within,
)
from seekloader.tools.audit.report import Finding
from seekloader.tools.audit.row_ids import Row
from seekloader.tools.audit.runs import rows_of

_UNREADABLE = (
    "Most likely rows could not be read, and max_errors had others stand in for them.",
    "Repair them. With max_errors=0, the error names each.",
)

_LEAST_LAP = 8  # Fewer rows may come in the same order by chance.


def judge_epochs(base: Baseline) -> list[Finding]:
    found = (_duplicated(base), _missing(base), _uneven(base), _same_order(base))
    return [finding for finding in found if finding is not None]


def _duplicated(base: Baseline) -> Finding | None:
    epoch = next((n for n, found in enumerate(base.tallies) if found.repeated), None)
    if epoch is None:
        return None
    facts, steps, repeated = base.facts, base.epochs[epoch], base.tallies[epoch].repeated
    parts = [[row for step in steps for row in step[r]] for r in range(len(base.runs))]
    holders = Counter(row for part in parts for row in set(part))
    shared = sum(holders[row] > 1 for row in repeated)
    padded = any(len(set(part)) == len(part) for part in parts)  # The longest has no repeats.
    ours = facts.library == "seekloader"
    if base.lap is not None:  # Later laps may well give a row to another rank.
        early = steps_within(steps, base.lap // 2) or steps[:1]
        parts = [[row for step in early for row in step[r]] for r in range(len(base.runs))]
        holders = Counter(row for part in parts for row in set(part))
        shared = sum(holders[row] > 1 for row in repeated)
    if base.coverage == "repeats" and base.lap is None:
        cause = "Ranks draw the very same samples: their samplers share a seed."
        fix = "Use seekloader.DataLoader with shard=True, which splits one sequence of draws."
        if ours:
            fix = "Pass shard=True, and the loader splits one sequence of draws over the ranks."
    elif facts.replaces and base.tallies[epoch].lost:
        cause, fix = _UNREADABLE
    elif not shared and facts.stream and ours and padded and base.lap is None:
        cause = "The ranks' streams differ in length, and the shorter repeat to keep in step."
        fix = "Give the ranks equal parts, or let the loader split one stream (shard=True)."
    elif not shared and facts.stream and facts.workers > 1:
        cause = f"Each of the {facts.workers} workers reads the whole stream."
        fix = "Split the stream by torch.utils.data.get_worker_info(), or use one worker."
    elif not shared and base.lap is not None:
        cause = "Some rank's part is so small that it begins again long before the others."
        fix = "Give the ranks equal parts."
    elif (ours or facts.ranks is None) and shared >= 0.9 * len(holders):
        cause = f"Nothing splits the data: every rank reads all that {facts.driver} gives."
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
    when = f"epoch {epoch}" if base.lap is None else f"the first lap of epoch {epoch}"
    where = f"{shared} of them on several ranks" if shared else "each within one rank"
    most = len(flatten(steps)) if base.lap is None else max(base.lap, repeated.total())
    summary = (
        f"{len(repeated)} rows come more than once in {when}, {where}: "
        f"{repeated.total()} of its {most} samples are repeats."
    )
    counts = {"rows": len(repeated), "repeats": repeated.total(), "on_several_ranks": shared}
    return Finding("duplicated", summary, counts, examples(repeated), cause, fix)


def _missing(base: Baseline) -> Finding | None:
    epoch = next((n for n, found in enumerate(base.tallies) if found.lost), None)
    if epoch is None:
        return None
    facts, found, alone = base.facts, base.tallies[epoch], base.reference
    lost, total = found.lost.total(), len(base.lap_rows) or (base.expected or found.lost).total()
    fix = "Leave the split to seekloader.DataLoader with shard=True."
    if ours := facts.library == "seekloader":
        fix = "Split the data once: pass shard=False if the sampler or dataset does it already."
    if problem := next((p for p in facts.problems if p.startswith("sharded")), None):
        cause, _, fix = (problem[0].upper() + problem[1:]).partition(". ")
        cause += "."
    elif facts.replaces:
        cause, fix = _UNREADABLE
    elif found.repeated:
        cause = "Where the ranks' parts overlap, other rows are in no part."
        fix = "The same as for `duplicated`."
    elif base.naming != "index" and facts.ranks is not None:
        cause = f"Sharded twice: each rank has its own dataset, and {facts.driver} splits that."
        fix = "Give every rank the whole dataset, or do not split it again (shard=False)."
    elif alone and alone.epochs and set(found.lost).isdisjoint(rows_of(alone.epochs[0])):
        cause = f"{facts.driver} leaves these rows out on one rank too."
        fix = "Make it yield every row. If it filters on purpose, say so with a Subset."
    elif lost < len(base.runs) and not facts.stream:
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


def _uneven(base: Baseline) -> Finding | None:
    for epoch in range(2):
        steps = [len(run.epochs[epoch].batches) for run in base.runs]
        if not any(run.epochs[epoch].whole for run in base.runs) and not base.facts.stream:
            steps = [run.facts.steps or 0 for run in base.runs]
        elif not base.whole:  # A rank that was stopped had at least one more.
            steps = [n + (not r.epochs[epoch].whole) for n, r in zip(steps, base.runs, strict=True)]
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
    if base.facts.library == "seekloader":
        fix = (
            'Leave tail="exact" out. If each rank has its own sampler or dataset, make them '
            "equally long, or let the loader split one (shard=True)."
        )
    extra = examples(flatten(base.epochs[epoch][min(steps) :]))
    counts = {"fewest": min(steps), "most": max(steps)}
    return Finding("uneven-steps", summary, counts, extra, cause, fix)


def _same_order(base: Baseline) -> Finding | None:
    facts, runs = base.facts, base.runs
    told = [run.unannounced for run in runs if run.unannounced is not None]
    if base.lap is not None and not base.whole:  # It has no second epoch, but a second lap.
        return _same_laps(base, base.lap)
    if not base.repeats_order:
        second, third = [run.epochs[1] for run in runs], told
        unnamed: list[dict[Row, Row]] = [{}] * len(runs)
        stuck = third and same_order(steps_of(second, unnamed), steps_of(third, unnamed))
        if base.shuffled and stuck:
            base.notes.append(
                "The order changes only because the check called set_epoch(epoch) before "
                "each epoch. A loop that does not gets the same order every time."
            )
        return None
    if told:
        cause = f"set_epoch() was called, but the order of {facts.driver} does not follow it."
    else:
        cause = f"{facts.driver} starts each epoch from the same seed, and is told no epoch."
    fix = (
        "Seed each epoch's shuffle with the seed and the epoch, and call set_epoch() in the "
        "loop; or use seekloader.DataLoader(shuffle=True), which needs neither."
    )
    if facts.library == "seekloader":
        fix = (
            f"Give {facts.driver} a set_epoch(), which the loader calls, and seed each shuffle "
            "with the epoch; or shuffle with a global generator that you do not seed there."
        )
    if facts.shuffled is None:
        fix += f" If the order is fixed on purpose, give {facts.driver} `shuffle = False`."
    rows = flatten(base.epochs[1])
    summary = f"Epoch 1 has the same shuffled order as epoch 0, in all {len(rows)} samples read."
    return Finding("same-order", summary, {"samples": len(rows)}, rows[:5], cause, fix)


def _same_laps(base: Baseline, lap: int) -> Finding | None:
    assert base.reference is not None
    rows = rows_of(base.reference.epochs[0])
    second = rows[lap : 2 * lap]
    if not base.shuffled or len(second) < _LEAST_LAP or second != rows[: len(second)]:
        return None
    summary = f"Each lap of {lap} rows has the same shuffled order as the first."
    cause = f"{base.facts.driver} shuffles once and repeats the result, as itertools.cycle does."
    fix = "Shuffle anew for each lap."
    if base.facts.shuffled is None:
        fix += f" If the order is fixed on purpose, give {base.facts.driver} `shuffle = False`."
    return Finding("same-order", summary, {"samples": len(second)}, rows[:5], cause, fix)
