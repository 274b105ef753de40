"""`resume` and `augmentation`: resume from each cut, and compare with the unbroken run."""

from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import NamedTuple, get_args

from seekloader.tools.audit.baseline import (
    Baseline,
    RowCounts,
    StepBatches,
    count_rows,
    draw_map,
    drop_allowance,
    examples,
    flatten,
    same_order,
    steps_of,
    steps_within,
)
from seekloader.tools.audit.describe import LEAVE_RNG, listed, seeding_fix
from seekloader.tools.audit.facts import LoaderFacts
from seekloader.tools.audit.launch import Launcher, RankFailure
from seekloader.tools.audit.report import Finding, cause_and_fix
from seekloader.tools.audit.row_ids import RecordedBatch, RowId
from seekloader.tools.audit.runs import CUT_EPOCH, CheckOptions, CutPoint, ResumedRun, run_resumed

_FIX = (
    "Use seekloader.DataLoader, whose state is exact at any step, and with shard=True on any "
    "number of ranks."
)
_OTHER_ROWS = (
    "Built again, the dataset holds other rows at the same indices, or in another order.",
    "Build it alike in every run: sort a list of files, and seed a random split.",
)


class _CutFault(NamedTuple):
    text: str
    rows: RowCounts = RowCounts()
    map: str = ""


def check_resumes(
    launcher: Launcher,
    options: CheckOptions,
    baseline: Baseline,
    other_ranks: int,
    has_faults: bool,
) -> list[Finding]:
    """Resume on the same ranks, and then on `other_ranks` if the unbroken run was sound."""
    facts = baseline.facts
    refusal = next((run.refusal for run in baseline.processes if run.refusal), None)
    # in_order=False gives up the state knowingly, and other findings may share the cause.
    if refusal and facts.is_ours and facts.in_order and not has_faults:
        return [_refusal_to_save(baseline, refusal)]
    if not (cuts := _cuts(baseline, refusal)):
        return []
    findings = _resume_on(options.ranks, launcher, options, baseline, cuts)
    if other_ranks == options.ranks:
        return findings
    if baseline.sound and len(baseline.runs) == options.ranks:
        return findings + _resume_on(other_ranks, launcher, options, baseline, cuts)
    why = "some processes share data" if baseline.sound else "the findings come first"
    baseline.notes.append(f"Resuming on {other_ranks} ranks was not checked: {why}.")
    return findings


def _cuts(baseline: Baseline, refusal: str | None) -> list[CutPoint]:
    """Those at which all ranks have saved a state."""
    runs, notes = baseline.processes, baseline.notes
    if not baseline.facts.has_state or refusal:
        stateless = "The loader has no state_dict(). A restarted run starts its epoch over."
        why = f"state_dict() raised {refusal}" if refusal else stateless
        notes.append(f"`resume` and `augmentation` were not checked. {why}")
        if baseline.replays is False:
            notes.append(
                f"{baseline.facts.ordered_by} cannot be replayed: built again with the same seeds, "
                "it gives another order. No loader can resume it until its shuffle is seeded."
            )
        return []
    cuts = [cut for cut in get_args(CutPoint) if all(cut in run.states for run in runs)]
    if "mid-epoch" not in cuts:
        notes.append("Too few steps were read for a cut in mid-epoch.")
    even = len({len(run.epochs[1].batches) for run in runs}) == 1
    # Ranks that end on different steps have no last batch in common.
    return [cut for cut in cuts if cut != "on the last batch" or (even and baseline.whole)]


def _resume_on(
    world_size: int,
    launcher: Launcher,
    options: CheckOptions,
    baseline: Baseline,
    cuts: list[CutPoint],
) -> list[Finding]:
    same, left = world_size == options.ranks, list(cuts)
    # Processes that share a data rank count once here too.
    counted = sorted(run.rank for run in baseline.runs) if same else range(world_size)
    resumed: dict[CutPoint, list[ResumedRun]] = {}
    failures: dict[str, dict[CutPoint, RankFailure]] = {}
    while left:  # A failure ends its launch, so the cuts that are left get another.
        states = {cut: [run.states[cut] for run in baseline.processes] for cut in left}
        job = partial(run_resumed, options, states, baseline.id_scheme)
        results, failure = launcher.run(
            world_size, job, f"After a resume on {world_size} rank(s): "
        )
        for ranks in results:
            resumed[left.pop(0)] = [ranks[rank] for rank in counted]
        if failure is not None and left:
            failures.setdefault(failure.what, {})[left.pop(0)] = failure
            if not failure.raised:
                break  # Each further hang would cost another timeout.

    errors, refusal = [], None
    for what, failed in failures.items():
        when, failure = " or ".join(failed), next(iter(failed.values()))
        if failure.raised and not same:
            baseline.notes.append(
                f"Cut {when}, it refuses to resume on {world_size} ranks, so nothing is lost "
                f"silently: {what}"
            )
        elif failure.refusal:
            errors.append(f"cut {when}, {failure.in_short}")
            refusal = refusal or failure.refusal
        else:
            errors.append(f"cut {when}, it fails: {what.rstrip('.')}")
    if same and any(ranks[0].empty_first for ranks in resumed.values()):
        baseline.notes.append(
            "A state saved on an epoch's last batch gives an empty pass first. A loop that "
            "resumes at the next epoch loses that whole epoch."
        )
    found = [_judge_rows(baseline, world_size, resumed, errors, refusal)]
    if same and "mid-epoch" in resumed:
        found.append(_judge_values(baseline, resumed["mid-epoch"]))
    return [finding for finding in found if finding is not None]


def _judge_rows(
    baseline: Baseline,
    world_size: int,
    runs: dict[CutPoint, list[ResumedRun]],
    errors: list[str],
    refusal: str | None,
) -> Finding | None:
    """One finding for all cuts on `world_size` ranks. `refusal` is seekloader's among `errors`."""
    facts, same = baseline.facts, world_size == len(baseline.processes)
    faults = [_CutFault(error) for error in errors]
    for cut, ranks in runs.items():
        ids = [rank.ids for rank in ranks]
        rests = [rank.rest for rank in ranks if rank.rest is not None]
        following, fault = steps_of([rank.following for rank in ranks], ids), None
        if rests:
            # On other ranks, drop_last drops another tail. The rest may be too short to show it.
            may_drop = 0 if same else drop_allowance(facts, following)
            ended = all(rest.whole for rest in rests)
            fault = _judge_rest(baseline, steps_of(rests, ids), same, may_drop, ended)
        if fault := fault or _judge_following(baseline, following, same):
            faults.append(fault._replace(text=f"cut {cut}, {fault.text}"))
    if not faults:
        return None
    worst = max(faults, key=lambda fault: (fault.rows.repeated + fault.rows.lost).total())
    repeated, lost = worst.rows.repeated.total(), worst.rows.lost.total()
    fix = _resume_fix(facts)
    unsplit = any(ranks[0].facts.ranks is None for ranks in runs.values())
    if same and any(_has_other_rows(baseline, ranks) for ranks in runs.values()):
        cause, fix = _OTHER_ROWS
    elif same and baseline.replays is False:
        cause, fix = _unreplayable(facts), _seed_it(facts)
    elif refusal is not None:
        cause, fix = cause_and_fix(refusal)
    elif errors and not (repeated or lost):
        cause = "The loader cannot go on from a state of its own."
    elif unsplit and len(baseline.runs) == 1 and not same and facts.is_ours:
        cause, fix = f"Nothing splits the data over {world_size} ranks.", "Pass shard=True."
    elif not same:
        cause = "The state counts each rank's own samples, which means nothing on other ranks."
    elif any(problem.startswith("state runs ahead") for problem in facts.problems):
        cause = "The sampler's state includes indices that were only prefetched."
    elif repeated and lost:
        cause = "The state holds the position but not the order, which is drawn anew."
    elif lost:
        cause = "The state is ahead of training, or its position is applied to the wrong epoch."
    else:
        cause = "The state lacks the position or the epoch, so the loader goes back."
    where = f"the same {world_size}" if same else f"{world_size} instead of {len(baseline.runs)}"
    summary = f"Resumed on {where} rank(s): {'; '.join(fault.text for fault in faults)}."
    counts = {"ranks": world_size, "repeated": repeated, "lost": lost, "cuts": len(faults)}
    rows = examples(worst.rows.repeated or worst.rows.lost)
    return Finding("resume", summary, counts, rows, cause, fix, worst.map)


def _refusal_to_save(baseline: Baseline, error: str) -> Finding:
    """`error` is what `state_dict` raised, after the name of its type."""
    kind, _, message = error.partition(": ")
    cause, fix = cause_and_fix(message)
    if baseline.replays is False:
        cause = _unreplayable(baseline.facts)
    summary = f"The loader cannot be saved: state_dict() raises {kind}."
    return Finding("resume", summary, {"ranks": len(baseline.runs)}, [], cause, fix)


def _unreplayable(facts: LoaderFacts) -> str:
    return (
        f"{facts.ordered_by} cannot be replayed: built again with the same seeds, it gives "
        "another order. Most often it shuffles with a seed from the clock or the system."
    )


def _has_other_rows(baseline: Baseline, ranks: list[ResumedRun]) -> bool:
    pairs = zip(baseline.runs, ranks, strict=True)
    return any(run.facts.fingerprint != rank.facts.fingerprint for run, rank in pairs)


def _seed_it(facts: LoaderFacts) -> str:
    return (
        f"Have {facts.ordered_by} take its order only from a fixed seed, set_epoch() and the "
        "global generators, or give it a state_dict() and load_state_dict() that hold the order."
    )


def _resume_fix(facts: LoaderFacts) -> str:
    if not facts.is_ours:
        return _FIX
    if facts.resume in ("sampler-state", "stream-state"):
        return f"Make the state_dict() of {facts.ordered_by} exact, or remove it for a replay."
    if facts.resume in ("replay", "stream-replay"):
        return _seed_it(facts)
    return "Build the loader as in the saved run: the same rows in the same order, and one seed."


def _judge_rest(
    baseline: Baseline, rest: StepBatches, same: bool, may_drop: int, ended: bool
) -> _CutFault | None:
    facts, unbroken, cut = baseline.facts, baseline.epochs[CUT_EPOCH], baseline.runs[0].cut_step
    steps = unbroken[:cut] + rest
    if steps[: len(unbroken)] == unbroken and (len(steps) == len(unbroken) or not baseline.whole):
        return None
    if not baseline.whole:
        if baseline.lap is not None:  # Further on, every row comes again anyway.
            near = max(baseline.lap // 2, 2 * len(flatten(unbroken[:1])))
            rest = steps_within(rest, near) or rest[:1]
        found = _judge_window(baseline, unbroken[:cut], unbroken[cut:], rest, ended)
        dropped = ended and found.lost.total() <= may_drop
        return _fault(replace(found, lost=Counter()) if dropped else found, steps)
    before = baseline.row_counts[CUT_EPOCH]
    if baseline.sound and baseline.expected is not None:
        found = count_rows(steps, baseline.expected, facts, max(may_drop, before.dropped.total()))
        return _fault(found, steps)
    if not same and (baseline.coverage == "repeats" or facts.stream):
        # The padding of either run cannot be told from a draw.
        may_drop += len(flatten(unbroken[-1:])) - 1 if facts.pads_batches else len(baseline.runs)
    found = count_rows(steps, Counter(flatten(unbroken)) - before.padding, facts, may_drop)
    if not same and baseline.coverage == "repeats" and found.repeated.total() <= may_drop:
        found = replace(found, repeated=Counter())  # draws that the unbroken run dropped
    return _fault(found, steps)


def _judge_window(
    baseline: Baseline, done: StepBatches, due: StepBatches, rest: StepBatches, ended: bool
) -> RowCounts:
    """With a limit on steps, only the rows close to the cut are certain to be in both runs."""
    got, before = Counter(flatten(rest)), Counter(flatten(done))
    near: Counter[RowId] = Counter()
    for number, step in enumerate(due):
        if number and 2 * (near.total() + len(flatten([step]))) > got.total():
            break
        near.update(flatten([step]))
    repeated: Counter[RowId] = Counter()
    if baseline.sound and baseline.coverage != "repeats":
        # An epoch's last step may be padded with rows from its start.
        repeated = Counter(row for row in flatten(rest[:-1] if ended else rest) if row in before)
    return RowCounts(repeated, near - got)


def _judge_following(baseline: Baseline, steps: StepBatches, same: bool) -> _CutFault | None:
    """The first whole epoch after the resume may have any new order."""
    unbroken = baseline.epochs[CUT_EPOCH]
    if not steps and unbroken:
        return _CutFault("the next epoch is empty", RowCounts(lost=Counter(flatten(unbroken))))
    if baseline.sound and (fault := _fault(baseline.count_rows(steps), steps)):
        return fault._replace(text=f"{fault.text} in the next epoch")
    fixed_length = same and baseline.whole and len(baseline.epochs[0]) == len(unbroken)
    if baseline.expected is None and fixed_length and len(steps) < 0.9 * len(unbroken):
        text = f"the next epoch has {len(steps)} steps instead of {len(unbroken)}"
        return _CutFault(text)
    if baseline.shuffled and not baseline.repeats_order:
        for epoch, earlier in enumerate(baseline.epochs):
            if same_order(earlier, steps):
                return _CutFault(f"the next epoch repeats epoch {epoch}'s order")
    return None


def _fault(found: RowCounts, steps: StepBatches) -> _CutFault | None:
    if found.sound:
        return None
    text = f"{found.repeated.total()} samples repeated and {found.lost.total()} lost"
    return _CutFault(text, found, draw_map([*flatten(steps), *found.lost], found))


def _judge_values(baseline: Baseline, ranks: list[ResumedRun]) -> Finding | None:
    """Compare the batches after a cut in mid-epoch with the unbroken run's of the same rows."""
    compared, changed = 0, []
    for run, rank in zip(baseline.runs, ranks, strict=True):
        due, rest = run.epochs[CUT_EPOCH].batches[run.cut_step :], rank.rest
        for before, after in _same_batches(due, rest.batches if rest else [], baseline.whole):
            compared += 1
            if before.values != after.values:
                changed.append([run.ids.get(row, row) for row in after.rows])
    if not changed:
        return None
    counts, rows = {"batches": len(changed), "compared": compared}, examples(changed[0])
    if _has_other_rows(baseline, ranks):
        summary = f"After a resume, {len(changed)} of {compared} batches hold other rows."
        return Finding("resume", summary, counts, rows, *_OTHER_ROWS)
    summary = (
        f"After a resume, {len(changed)} of {compared} batches hold the same rows as in the "
        "unbroken run, but other values."
    )
    return Finding("augmentation", summary, counts, rows, *_why_other_values(baseline.facts))


def _same_batches(
    due: list[RecordedBatch], got: list[RecordedBatch], whole: bool
) -> list[tuple[RecordedBatch, RecordedBatch]]:
    """Each batch after the resume beside its own. Rows that come again may have other noise."""
    pairs = list(takewhile(lambda pair: pair[0].rows == pair[1].rows, zip(due, got, strict=False)))
    if whole:  # Out of step, only rows that both runs have once are known to be the same batch.
        counts = Counter(tuple(batch.rows) for batch in due + got)
        later = {tuple(batch.rows): batch for batch in due[len(pairs) :]}
        for batch in got[len(pairs) :]:
            if (rows := tuple(batch.rows)) in later and counts[rows] == 2:
                pairs.append((later[rows], batch))
    return pairs


def _why_other_values(facts: LoaderFacts) -> tuple[str, str]:
    cause = "The dataset or collate_fn draws from a random generator that the state does not hold"
    if not facts.is_ours:
        own = " Give it a seed_fn for the stream's own." * bool(facts.stream and facts.generators)
        return f"{cause}.", f"Use seekloader.DataLoader, which seeds each batch by its place.{own}"
    if not facts.seeds_noise:
        return f"{cause}.", LEAVE_RNG
    if facts.generators and not facts.has_seed_fn:
        return f"{cause}: {listed(facts.generators)}.", seeding_fix(True, facts.stream)
    keep = "its state_dict()" if facts.dataset_has_state else "a state_dict() for the dataset"
    return (
        f"{cause}, or its rows depend on the clock, the process or earlier reads.",
        f"Seed every such generator in seed_fn(dataset, seed), and keep the rest in {keep}.",
    )
