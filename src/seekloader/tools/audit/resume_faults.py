"""Judging the resumed runs against the unbroken one: `resume` and `augmentation`."""

from collections import Counter
from itertools import takewhile
from typing import NamedTuple

from seekloader.tools.audit.baseline import (
    Baseline,
    Steps,
    Tally,
    draw_map,
    drop_allowance,
    examples,
    flatten,
    same_order,
    steps_of,
    steps_within,
    tally,
)
from seekloader.tools.audit.describe import listed, seeding_fix
from seekloader.tools.audit.facts import Facts
from seekloader.tools.audit.report import Finding, cause_and_fix
from seekloader.tools.audit.row_ids import Batch, Row
from seekloader.tools.audit.runs import CUT_EPOCH, Cut, Resumed

_FIX = (
    "Use seekloader.DataLoader, whose state is exact at any step, and with shard=True on any "
    "number of ranks."
)
_OTHER_ROWS = (
    "Built again, the dataset holds other rows at the same indices, or in another order.",
    "Build it alike in every run: sort a list of files, and seed a random split.",
)


class _Fault(NamedTuple):
    text: str
    repeated: Counter[Row]
    lost: Counter[Row]
    map: str = ""


def judge_resumes(
    base: Baseline,
    world_size: int,
    same: bool,
    runs: dict[Cut, list[Resumed]],
    errors: list[str],
    refusal: str | None,
) -> Finding | None:
    """One finding for all cuts on `world_size` ranks. `refusal` is seekloader's among `errors`."""
    faults = [_Fault(error, Counter(), Counter()) for error in errors]
    for cut, ranks in runs.items():
        names = [rank.names for rank in ranks]
        rests = [rank.rest for rank in ranks if rank.rest is not None]
        following, fault = steps_of([rank.following for rank in ranks], names), None
        if rests:
            # On other ranks, drop_last drops another tail. The rest may be too short to show it.
            may_drop = 0 if same else drop_allowance(base.facts, following)
            ended = all(rest.whole for rest in rests)
            fault = _judge_rest(base, steps_of(rests, names), same, may_drop, ended)
        if fault := fault or _judge_following(base, following, same):
            faults.append(fault._replace(text=f"cut {cut}, {fault.text}"))
    if not faults:
        return None
    worst = max(faults, key=lambda fault: fault.repeated.total() + fault.lost.total())
    repeated, lost = worst.repeated.total(), worst.lost.total()
    fix = _resume_fix(base.facts)
    unsplit = len(base.runs) == 1 and any(ranks[0].facts.ranks is None for ranks in runs.values())
    if same and any(_has_other_rows(base, ranks) for ranks in runs.values()):
        cause, fix = _OTHER_ROWS
    elif same and base.replays is False:
        cause, fix = _unreplayable(base.facts), _seed_it(base.facts)
    elif refusal is not None:
        cause, fix = cause_and_fix(refusal)
    elif errors and not (repeated or lost):
        cause = "The loader cannot go on from a state of its own."
    elif unsplit and not same and base.facts.library == "seekloader":
        cause, fix = f"Nothing splits the data over {world_size} ranks.", "Pass shard=True."
    elif not same:
        cause = "The state counts each rank's own samples, which means nothing on other ranks."
    elif any(problem.startswith("state runs ahead") for problem in base.facts.problems):
        cause = "The sampler's state includes indices that were only prefetched."
    elif repeated and lost:
        cause = "The state holds the position but not the order, which is drawn anew."
    elif lost:
        cause = "The state is ahead of training, or its position is applied to the wrong epoch."
    else:
        cause = "The state lacks the position or the epoch, so the loader goes back."
    where = f"the same {world_size}" if same else f"{world_size} instead of {len(base.runs)}"
    summary = f"Resumed on {where} rank(s): {'; '.join(fault.text for fault in faults)}."
    counts = {"ranks": world_size, "repeated": repeated, "lost": lost, "cuts": len(faults)}
    rows = examples(worst.repeated or worst.lost)
    return Finding("resume", summary, counts, rows, cause, fix, worst.map)


def judge_refusal_to_save(base: Baseline, error: str) -> Finding:
    """`error` is what `state_dict` raised, after the name of its type."""
    kind, _, message = error.partition(": ")
    cause, fix = cause_and_fix(message)
    if base.replays is False:
        cause = _unreplayable(base.facts)
    summary = f"The loader cannot be saved: state_dict() raises {kind}."
    return Finding("resume", summary, {"ranks": len(base.runs)}, [], cause, fix)


def _unreplayable(facts: Facts) -> str:
    return (
        f"{facts.driver} cannot be replayed: built again with the same seeds, it gives another "
        "order. Most often it shuffles with a seed from the clock or the system."
    )


def _has_other_rows(base: Baseline, ranks: list[Resumed]) -> bool:
    pairs = zip(base.runs, ranks, strict=True)
    return any(run.facts.fingerprint != rank.facts.fingerprint for run, rank in pairs)


def _seed_it(facts: Facts) -> str:
    return (
        f"Have {facts.driver} take its order only from a fixed seed, set_epoch() and the global "
        "generators, or give it a state_dict() and load_state_dict() that hold the order."
    )


def _resume_fix(facts: Facts) -> str:
    if facts.library != "seekloader":
        return _FIX
    if facts.resume in ("sampler-state", "stream-state"):
        return f"Make the state_dict() of {facts.driver} exact, or remove it for a replay."
    if facts.resume in ("replay", "stream-replay"):
        return _seed_it(facts)
    return "Build the loader as in the saved run: the same rows in the same order, and one seed."


def _judge_rest(
    base: Baseline, rest: Steps, same: bool, may_drop: int, ended: bool
) -> _Fault | None:
    unbroken, cut = base.epochs[CUT_EPOCH], base.runs[0].cut_step
    steps = unbroken[:cut] + rest
    if steps[: len(unbroken)] == unbroken and (len(steps) == len(unbroken) or not base.whole):
        return None
    if not base.whole:
        if base.lap is not None:  # Further on, every row comes again anyway.
            near = max(base.lap // 2, 2 * len(flatten(unbroken[:1])))
            rest = steps_within(rest, near) or rest[:1]
        found = _judge_window(base, unbroken[:cut], unbroken[cut:], rest, ended)
        dropped = ended and found.lost.total() <= may_drop
        return _fault(found._replace(lost=Counter()) if dropped else found, steps)
    before = base.tallies[CUT_EPOCH]
    if base.sound and base.expected is not None:
        found = tally(steps, base.expected, base.facts, max(may_drop, before.dropped.total()))
        return _fault(found, steps)
    if not same and (base.coverage == "repeats" or base.facts.stream):
        # The padding of either run cannot be told from a draw.
        may_drop += len(flatten(unbroken[-1:])) - 1 if base.facts.pads_batches else len(base.runs)
    found = tally(steps, Counter(flatten(unbroken)) - before.padding, base.facts, may_drop)
    if not same and base.coverage == "repeats" and found.repeated.total() <= may_drop:
        found = found._replace(repeated=Counter())  # draws that the unbroken run dropped
    return _fault(found, steps)


def _judge_window(base: Baseline, done: Steps, due: Steps, rest: Steps, ended: bool) -> Tally:
    """With a limit on steps, only the rows close to the cut are certain to be in both runs."""
    got, before = Counter(flatten(rest)), Counter(flatten(done))
    near: Counter[Row] = Counter()
    for number, step in enumerate(due):
        if number and 2 * (near.total() + len(flatten([step]))) > got.total():
            break
        near.update(flatten([step]))
    repeated: Counter[Row] = Counter()
    if base.sound and base.coverage != "repeats":
        # An epoch's last step may be padded with rows from its start.
        repeated = Counter(row for row in flatten(rest[:-1] if ended else rest) if row in before)
    return Tally(repeated, near - got, Counter(), Counter())


def _judge_following(base: Baseline, steps: Steps, same: bool) -> _Fault | None:
    """The first whole epoch after the resume may have any new order."""
    unbroken = base.epochs[CUT_EPOCH]
    if not steps and unbroken:
        lost = Counter(flatten(unbroken))
        return _Fault("the next epoch is empty", Counter(), lost)
    if base.sound and (fault := _fault(base.tally(steps), steps)):
        return fault._replace(text=f"{fault.text} in the next epoch")
    fixed_length = same and base.whole and len(base.epochs[0]) == len(unbroken)
    if base.expected is None and fixed_length and len(steps) < 0.9 * len(unbroken):
        text = f"the next epoch has {len(steps)} steps instead of {len(unbroken)}"
        return _Fault(text, Counter(), Counter())
    if base.shuffled and not base.repeats_order:
        for epoch, earlier in enumerate(base.epochs):
            if same_order(earlier, steps):
                return _Fault(f"the next epoch repeats epoch {epoch}'s order", Counter(), Counter())
    return None


def _fault(found: Tally, steps: Steps) -> _Fault | None:
    if found.sound:
        return None
    text = f"{found.repeated.total()} samples repeated and {found.lost.total()} lost"
    return _Fault(text, found.repeated, found.lost, draw_map([*flatten(steps), *found.lost], found))


def judge_values(base: Baseline, ranks: list[Resumed]) -> Finding | None:
    """Compare the batches after a cut in mid-epoch with the unbroken run's of the same rows."""
    compared, changed = 0, []
    for run, rank in zip(base.runs, ranks, strict=True):
        due, rest = run.epochs[CUT_EPOCH].batches[run.cut_step :], rank.rest
        for before, after in _same_batches(due, rest.batches if rest else [], base.whole):
            compared += 1
            if before.values != after.values:
                changed.append([run.names.get(row, row) for row in after.rows])
    if not changed:
        return None
    counts, rows = {"batches": len(changed), "compared": compared}, examples(changed[0])
    if _has_other_rows(base, ranks):
        summary = f"After a resume, {len(changed)} of {compared} batches hold other rows."
        return Finding("resume", summary, counts, rows, *_OTHER_ROWS)
    summary = (
        f"After a resume, {len(changed)} of {compared} batches hold the same rows as in the "
        "unbroken run, but other values."
    )
    return Finding("augmentation", summary, counts, rows, *_why_other_values(base.facts))


def _same_batches(due: list[Batch], got: list[Batch], whole: bool) -> list[tuple[Batch, Batch]]:
    """Each batch after the resume beside its own. Rows that come again may have other noise."""
    pairs = list(takewhile(lambda pair: pair[0].rows == pair[1].rows, zip(due, got, strict=False)))
    if whole:  # Out of step, only rows that both runs have once are known to be the same batch.
        counts = Counter(tuple(batch.rows) for batch in due + got)
        later = {tuple(batch.rows): batch for batch in due[len(pairs) :]}
        for batch in got[len(pairs) :]:
            if (rows := tuple(batch.rows)) in later and counts[rows] == 2:
                pairs.append((later[rows], batch))
    return pairs


def _why_other_values(facts: Facts) -> tuple[str, str]:
    cause = "The dataset or collate_fn draws from a random generator that the state does not hold"
    if facts.library != "seekloader":
        own = " Give it a seed_fn for the stream's own." * bool(facts.stream and facts.generators)
        return f"{cause}.", f"Use seekloader.DataLoader, which seeds each batch by its place.{own}"
    if not facts.seeds_noise:
        return f"{cause}.", "Leave rng=None out, and the loader seeds each batch by its place."
    if facts.generators and not facts.has_seed_fn:
        return f"{cause}: {listed(facts.generators)}.", seeding_fix(True, facts.stream)
    keep = "its state_dict()" if facts.dataset_has_state else "a state_dict() for the dataset"
    return (
        f"{cause}, or its rows depend on the clock, the process or earlier reads.",
        f"Seed every such generator in seed_fn(dataset, seed), and keep the rest in {keep}.",
    )
