"""Judging the unbroken run: `duplicated`, `missing`, `uneven-steps` and `same-order`."""

from collections import Counter
from itertools import combinations

from seekloader.audit.drive import Pass, Reference, Unbroken
from seekloader.audit.facts import Coverage
from seekloader.audit.report import Finding
from seekloader.audit.tags import Row
from seekloader.audit.tally import (
    Steps,
    Tally,
    draw_map,
    drop_allowance,
    examples,
    flatten,
    looks_shuffled,
    same_order,
    steps_of,
    tally,
)


class Baseline:
    """The unbroken run, and what its epochs should have held."""

    def __init__(self, runs: list[Unbroken], reference: Reference | None, keyed: bool) -> None:
        self.notes: list[str] = []
        self.runs, self.facts = self._data_ranks(runs), runs[0].facts
        self.whole = all(one.whole for run in runs for one in run.epochs)
        self.naming = runs[0].naming
        self._reference, self._keyed = reference, keyed
        if self._ranks_stamp_their_rows():
            self.naming = "index"
        self.epochs = [self.steps([run.epochs[n] for run in self.runs]) for n in range(2)]
        self.coverage = self.facts.coverage or self._coverage_alone()
        self.expected = self._expected() if self.whole else None
        self.tallies = [self.tally(steps) for steps in self.epochs]
        self.shuffled = self.facts.shuffled
        if self.shuffled is None:
            by_id = self.facts.stream or keyed or self.naming == "content"
            self.shuffled = looks_shuffled(self.epochs[0], dense=by_id)
        self.repeats_order = self.shuffled and same_order(*self.epochs)

    def steps(self, passes: list[Pass]) -> Steps:
        named = self.naming != "index"
        return steps_of(passes, [run.names if named else {} for run in self.runs])

    def tally(self, steps: Steps) -> Tally:
        """Hold an epoch against what the sampler promises."""
        if self.coverage == "repeats":
            return Tally(_copied_draws(steps), Counter(), Counter(), Counter())
        return tally(steps, self.expected, self.facts, drop_allowance(self.facts, steps))

    @property
    def sound(self) -> bool:
        return all(found.sound for found in self.tallies)

    def map(self) -> str:
        if self.coverage == "repeats":
            return ""
        worst = next((n for n, found in enumerate(self.tallies) if not found.sound), 0)
        return draw_map(self.expected or flatten(self.epochs[worst]), self.tallies[worst])

    def findings(self) -> list[Finding]:
        found = (self._duplicated(), self._missing(), self._uneven(), self._same_order())
        return [finding for finding in found if finding is not None]

    def _data_ranks(self, runs: list[Unbroken]) -> list[Unbroken]:
        """One process of each model replica, if several share each replica's data on purpose."""
        kept = _one_of_each_replica(runs)
        if len(kept) < len(runs):
            self.notes.append(
                f"The {len(runs)} processes form {len(kept)} data ranks. Those that share one got "
                "the same rows, and count once."
            )
        return kept

    def _ranks_stamp_their_rows(self) -> bool:
        """Whether rows differ by rank only since they hold a process id or the like."""
        alone, last = self._reference, self.runs[-1]
        if self.naming != "content" or alone is None or alone.facts.rows != last.facts.rows:
            return False
        shared = set(_rows(last.epochs[0])) & set(_rows(self.runs[0].epochs[0]))
        foreign = set(last.names.values()).isdisjoint(alone.names.values())
        return foreign and 2 * len(shared) < len(set(_rows(last.epochs[0])))

    def _coverage_alone(self) -> Coverage:
        """What an unknown sampler or stream does on one rank is taken to be what it means to do."""
        alone = self._reference
        if alone is None or not alone.epochs:
            return "all"
        first, second = (_rows(one) for one in alone.epochs)
        if len(set(first)) < len(first):
            self.notes.append(
                f"{self.facts.driver} repeats rows within an epoch on one rank too, so it is taken "
                "to sample with replacement."
            )
            return "repeats"
        slack = drop_allowance(alone.facts, steps_of(alone.epochs[:1], [{}]))
        if all(one.whole for one in alone.epochs) and len(set(second) - set(first)) > slack:
            self.notes.append(
                f"{self.facts.driver} picks other rows in each epoch on one rank too, so rows "
                "that an epoch leaves out are not counted as missing."
            )
            return "distinct"
        return "all"

    def _expected(self) -> Counter[Row] | None:
        facts, alone = self.facts, self._reference
        if self.coverage in ("distinct", "repeats"):
            return None
        by_index = self.naming == "index" and not self._keyed
        seen = flatten(self.epochs[0])
        numbered = facts.rows is not None and all(type(row) is int for row in seen)
        if by_index and self.coverage == "all" and numbered:
            return Counter(range(facts.rows or 0))
        if alone is not None and alone.subset is not None:
            names = {} if by_index else alone.names
            return Counter(names.get(row, row) for row in alone.subset)
        if alone is not None and alone.names and not by_index:
            return Counter(alone.names.values())
        if alone is not None and alone.epochs and alone.epochs[0].whole:
            return Counter(_rows(alone.epochs[0]))
        return None

    def _duplicated(self) -> Finding | None:
        epoch = next((n for n, found in enumerate(self.tallies) if found.repeated), None)
        if epoch is None:
            return None
        facts, steps, repeated = self.facts, self.epochs[epoch], self.tallies[epoch].repeated
        parts = [[row for step in steps for row in step[r]] for r in range(len(self.runs))]
        holders = Counter(row for part in parts for row in set(part))
        shared = sum(holders[row] > 1 for row in repeated)
        padded = any(len(set(part)) == len(part) for part in parts)  # The longest has no repeats.
        if self.coverage == "repeats":
            cause = "Ranks draw the very same samples: their samplers share a seed."
            fix = "Use seekloader.DataLoader, which splits one sequence of draws over the ranks."
        elif not shared and facts.stream and facts.library == "seekloader" and padded:
            cause = "The ranks' streams differ in length, and the shorter repeat to keep in step."
            fix = "Give the ranks equal parts, or let the loader split one stream (shard=True)."
        elif not shared and facts.stream and facts.workers > 1:
            cause = f"Each of the {facts.workers} workers reads the whole stream."
            fix = "Split the stream by torch.utils.data.get_worker_info(), or use one worker."
        elif facts.ranks is None and shared >= 0.9 * len(holders):
            cause = f"Nothing splits the data: every rank reads all that {facts.driver} gives."
            fix = (
                "Split the stream by rank, or use seekloader.DataLoader with shard=True."
                if facts.stream
                else "Use seekloader.DataLoader without shard=False, or a DistributedSampler."
            )
        else:
            cause = (
                "The ranks' parts overlap. Most often each rank shuffles with a seed of its own "
                "before it takes its part, or is given a wrong rank or world size."
            )
            fix = "Give all ranks one seed and their real rank, or let seekloader.DataLoader split."
        where = f"{shared} of them on several ranks" if shared else "each within one rank"
        summary = (
            f"{len(repeated)} rows come more than once in epoch {epoch}, {where}: "
            f"{repeated.total()} of its {len(flatten(steps))} samples are repeats."
        )
        counts = {"rows": len(repeated), "repeats": repeated.total(), "on_several_ranks": shared}
        return Finding("duplicated", summary, counts, examples(repeated), cause, fix)

    def _missing(self) -> Finding | None:
        epoch = next((n for n, found in enumerate(self.tallies) if found.lost), None)
        if epoch is None or self.expected is None:
            return None
        facts, found, alone = self.facts, self.tallies[epoch], self._reference
        lost, total = found.lost.total(), self.expected.total()
        fix = "Leave the split to seekloader.DataLoader."
        if problem := next((p for p in facts.problems if p.startswith("sharded")), None):
            cause, _, fix = (problem[0].upper() + problem[1:]).partition(". ")
            cause += "."
        elif found.repeated:
            cause = "Where the ranks' parts overlap, other rows are in no part."
            fix = "The same as for `duplicated`."
        elif self.naming != "index" and facts.ranks is not None:
            cause = f"Sharded twice: each rank has its own dataset, and {facts.driver} splits that."
            fix = "Give every rank the whole dataset, or do not split it again (shard=False)."
        elif alone and alone.epochs and set(found.lost).isdisjoint(_rows(alone.epochs[0])):
            cause = f"{facts.driver} leaves these rows out on one rank too."
            fix = "Make it yield every row. If it filters on purpose, say so with a Subset."
        elif lost < len(self.runs) and not facts.stream:
            cause = "The rows that the ranks cannot share equally are cut off, with no drop_last."
        elif facts.stream and facts.library == "seekloader":
            cause = (
                "The ranks' parts of the stream differ in length, and all end with the shortest."
            )
            fix = "Give the ranks equal parts, or let the loader split the stream (shard=True)."
        else:
            cause = (
                "The ranks' parts do not add up to the data: it is split twice, or for more ranks "
                "than there are."
            )
        summary = f"{lost} of {total} rows reach no rank in epoch {epoch}."
        counts = {"lost": lost, "rows": total}
        return Finding("missing", summary, counts, examples(found.lost), cause, fix)

    def _uneven(self) -> Finding | None:
        for epoch in range(2):
            steps = [len(run.epochs[epoch].batches) for run in self.runs]
            if not any(run.epochs[epoch].whole for run in self.runs) and not self.facts.stream:
                steps = [run.facts.steps or 0 for run in self.runs]
            elif not self.whole:  # A rank that was stopped had at least one more.
                steps = [
                    n + (not r.epochs[epoch].whole) for n, r in zip(steps, self.runs, strict=True)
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
        fix = 'Use seekloader.DataLoader with its default tail="pad", which keeps ranks in step.'
        extra = examples(flatten(self.epochs[epoch][min(steps) :]))
        counts = {"fewest": min(steps), "most": max(steps)}
        return Finding("uneven-steps", summary, counts, extra, cause, fix)

    def _same_order(self) -> Finding | None:
        facts, runs = self.facts, self.runs
        told = [run.unannounced for run in runs if run.unannounced is not None]
        if not self.repeats_order:
            second, third = [run.epochs[1] for run in runs], told
            unnamed: list[dict[Row, Row]] = [{}] * len(runs)
            stuck = third and same_order(steps_of(second, unnamed), steps_of(third, unnamed))
            if self.shuffled and stuck:
                self.notes.append(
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
        if facts.shuffled is None:
            fix += f" If the order is fixed on purpose, give {facts.driver} `shuffle = False`."
        rows = flatten(self.epochs[1])
        summary = (
            f"Epoch 1 has the same shuffled order as epoch 0, in all {len(rows)} samples read."
        )
        return Finding("same-order", summary, {"samples": len(rows)}, rows[:5], cause, fix)


def _one_of_each_replica(runs: list[Unbroken]) -> list[Unbroken]:
    by_rank: dict[tuple[int, int] | None, list[Unbroken]] = {}
    for run in runs:
        by_rank.setdefault(run.facts.ranks, []).append(run)
    size = len(by_rank)
    if size == 1 or set(by_rank) != {(rank, size) for rank in range(size)}:
        return runs
    for first, *twins in by_rank.values():
        if any(_rows(twin.epochs[0]) != _rows(first.epochs[0]) for twin in twins):
            return runs
    return [twins[0] for twins in by_rank.values()]


def _copied_draws(steps: Steps) -> Counter[Row]:
    """The draws of each rank that has the very same sequence as an earlier one."""
    parts = [
        [row for step in steps for row in step[r]] for r in range(len(steps[0]) if steps else 0)
    ]
    copies = {
        later
        for earlier, later in combinations(range(len(parts)), 2)
        if parts[earlier] == parts[later] and _looks_random(parts[later])
    }
    return Counter(row for rank in copies for row in parts[rank])


def _looks_random(draws: list[Row]) -> bool:
    """Whether independent draws would hardly ever give this sequence twice."""
    commonest = max(Counter(draws).values(), default=0)
    return len(draws) - commonest >= 7


def _rows(one: Pass) -> list[Row]:
    return [row for batch in one.batches for row in batch.rows]
