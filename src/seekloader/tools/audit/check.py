"""`check_loader`: run a loader on real ranks, cut and resume it, and report what goes wrong."""

import pickle
import re
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any, get_args

from seekloader.errors import whole_number
from seekloader.tools.audit.baseline import Baseline, flatten, steps_within
from seekloader.tools.audit.epoch_faults import judge_epochs
from seekloader.tools.audit.launch import (
    Heartbeat,
    ImportedFunction,
    LaunchResult,
    RankFailure,
    RankJob,
    can_fork,
    launch,
)
from seekloader.tools.audit.noise import NoiseTrace, judge_noise, read_traces, run_probed
from seekloader.tools.audit.report import Finding, Report, cause_and_fix
from seekloader.tools.audit.resume_faults import judge_refusal_to_save, judge_resumes, judge_values
from seekloader.tools.audit.row_ids import IdScheme, RowId
from seekloader.tools.audit.runs import (
    CheckOptions,
    CutPoint,
    RecordedPass,
    ResumedRun,
    SingleRankRun,
    UnbrokenRun,
    run_resumed,
    run_single_rank,
    run_unbroken,
)

_MAX_RANKS = 64
_PROBED_BATCHES, _SOME_STEPS = 3, 32


class CheckError(RuntimeError):
    """The check could not be carried out: the factory or its loader raised, died or hung."""


def check_loader(
    make_loader: Callable[[], Any] | str,
    *,
    ranks: int = 2,
    resume_ranks: int | None = None,
    key: Callable[[Any], Any] | str | None = None,
    max_steps: int | None = None,
    set_epoch: bool = True,
    timeout: float = 60,
    progress: Callable[[str], None] | None = None,
) -> Report:
    """Find out, by running it, whether a loader repeats or loses samples.

        report = check_loader(make_loader)
        assert report.ok, report

    Args:
        make_loader: Takes no arguments and returns any loader. It is called on each rank, on CPU,
            with a gloo process group in place. Text such as "train:make_loader" names a function.
        ranks: How many ranks to run.
        resume_ranks: Resuming is tried on `ranks`, and on this many too. By default one more,
            unless `ranks` is 1.
        key: Returns a sample's id. Iterable datasets need one.
        max_steps: Reads no more than this many steps of an epoch.
        set_epoch: Whether the loop calls `set_epoch` before each epoch, where there is one.
        timeout: Seconds without progress after which the ranks count as hung.
        progress: Is told what the ranks are doing, several times a second.

    Raises:
        RuntimeError: The factory or its loader raised, died or hung before any resume. An error
            of seekloader's own is a finding instead.
    """
    ranks = whole_number("ranks", ranks, 1, _MAX_RANKS)
    if resume_ranks is None:
        resume_ranks = ranks + (ranks > 1)
    else:
        resume_ranks = whole_number("resume_ranks", resume_ranks, 1, _MAX_RANKS)
    if max_steps is not None:
        max_steps = whole_number("max_steps", max_steps, 1)
    if not timeout > 0:
        raise ValueError(f"timeout must be a positive number of seconds, but got {timeout!r}.")
    factory = _function("make_loader", make_loader)
    options = CheckOptions(
        factory, None if key is None else _function("key", key), max_steps, set_epoch
    )
    return _LoaderCheck(options, ranks, timeout, progress).run(resume_ranks)


def _function(name: str, given: Any) -> Callable[..., Any]:
    if isinstance(given, str):
        return ImportedFunction(given)
    if not callable(given):
        raise TypeError(
            f"{name} must be a function, but got a {type(given).__name__}. Each rank builds its "
            "own loader, so pass `lambda: DataLoader(...)` and not the loader."
        )
    if not can_fork():
        try:
            pickle.dumps(given)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise TypeError(
                f"{name} must be a module-level function here: ranks can be forked only on Linux, "
                f"from a process with no process group and no CUDA context ({error})."
            ) from None
    return given  # type: ignore[no-any-return]


class _LoaderCheck:
    def __init__(
        self, options: CheckOptions, ranks: int, timeout: float, progress: Heartbeat | None
    ) -> None:
        self._options, self._ranks, self._timeout, self._progress = (
            options,
            ranks,
            timeout,
            progress,
        )
        self._notes: list[str] = []
        self._warnings: dict[str, str] = {}

    def run(self, resume_ranks: int) -> Report:
        launched = self._launch(self._ranks, partial(run_unbroken, self._options))
        self._keep(launched.warnings, "")
        if launched.failure is not None:
            return self._refused(launched.failure)
        runs: list[UnbrokenRun] = launched.results[0]
        baseline = Baseline(runs, self._run_alone(runs), keyed=self._options.key is not None)
        if not flatten(baseline.epochs[0]):
            raise CheckError("The loader gave no batch on any rank, so there is nothing to check.")
        findings = judge_epochs(baseline) + self._noise(baseline, runs)
        self._notes += baseline.notes + _limits(baseline)
        if baseline.lap is not None and not baseline.whole:  # A few laps show as much as thousands.
            enough = len(steps_within(baseline.epochs[0], 4 * baseline.lap)) + _SOME_STEPS
            self._options = replace(self._options, max_steps=min(enough, len(baseline.epochs[0])))
        refusal = next((run.refusal for run in runs if run.refusal), None)
        # in_order=False gives up the state knowingly, and other findings may share the cause.
        if (
            refusal
            and baseline.facts.library == "seekloader"
            and baseline.facts.in_order
            and not findings
        ):
            findings.append(judge_refusal_to_save(baseline, refusal))
        elif cuts := self._cuts(runs, baseline, refusal):
            findings += self._resume(baseline, runs, cuts, self._ranks)
            if resume_ranks != self._ranks and baseline.sound and len(baseline.runs) == len(runs):
                findings += self._resume(baseline, runs, cuts, resume_ranks)
            elif resume_ranks != self._ranks:
                why = "some processes share data" if baseline.sound else "the findings come first"
                self._notes.append(f"Resuming on {resume_ranks} ranks was not checked: {why}.")
        steps = baseline.epochs[0]
        summary = (
            f"{baseline.facts.ordered_by} on {self._ranks} rank(s): {len(flatten(steps))} samples "
            f"in {len(steps)} steps {'an epoch' if baseline.whole else 'read of each epoch'}."
        )
        return Report(summary, findings, self._notes, baseline.map(), [*self._warnings.values()])

    def _refused(self, failure: RankFailure) -> Report:
        if failure.refusal is None:
            raise CheckError(str(failure))
        summary = f"On rank {failure.rank}, while {failure.doing}, {_in_short(failure)}."
        finding = Finding("refused", summary, {}, [], *cause_and_fix(failure.refusal))
        title = f"The loader does not run on {self._ranks} rank(s)."
        notes = ["Nothing else was checked."]
        return Report(title, [finding], notes, "", [*self._warnings.values()])

    def _keep(self, warnings: list[str], when: str) -> None:
        """Those that differ only in a rank's or an epoch's number count once."""
        for text in warnings:
            self._warnings.setdefault(re.sub(r"\d+", "", text), when + text)

    def _launch(self, world_size: int, job: RankJob) -> LaunchResult:
        def watch(doing: str) -> None:
            if self._progress is not None:
                self._progress(f"{world_size} rank(s): {doing}")

        return launch(world_size, job, self._timeout, watch)

    def _run_alone(self, runs: list[UnbrokenRun]) -> SingleRankRun | None:
        """Run the factory alone, if the loader's parts do not show what an epoch should hold."""
        facts, id_scheme = runs[0].facts, runs[0].id_scheme
        whole = all(one.whole for run in runs for one in run.epochs)
        by_index = id_scheme == "index" and self._options.key is None
        if facts.coverage in ("distinct", "repeats") or (facts.coverage == "all" and by_index):
            return None
        # Reading more than all ranks together, it meets any repeats that chance gave them.
        limit = 4 * sum(len(run.epochs[0].batches) + 1 for run in runs)
        launched = self._launch(1, partial(run_single_rank, self._options, id_scheme, whole, limit))
        if launched.failure is None:
            alone: SingleRankRun = launched.results[0][0]
            return alone
        self._notes.append(
            "The factory does not work on one rank, so what an epoch should hold is a guess, and "
            f"missing rows may go unseen ({launched.failure.what})"
        )
        return None

    def _noise(self, baseline: Baseline, runs: list[UnbrokenRun]) -> list[Finding]:
        """Start the loader again under a probe. That also shows whether a stream replays."""
        facts = baseline.facts
        if not facts.is_dataloader or not (facts.workers or facts.stream or self._ranks > 1):
            return []
        openings, traces = self._probe(baseline, None)
        if openings and facts.stream and facts.in_order:
            pairs = zip((run.epochs[0] for run in runs), openings, strict=True)
            baseline.replays = all(_begin_alike(*pair) for pair in pairs)

        def makes_noise(generator: str) -> bool:
            perturbed, _ = self._probe(baseline, generator)
            alike = all(map(_begin_alike, openings, perturbed))
            return bool(perturbed) and alike and perturbed != openings

        finding = judge_noise(baseline, traces, makes_noise)
        return [] if finding is None else [finding]

    def _probe(
        self, baseline: Baseline, perturbed: str | None
    ) -> tuple[list[RecordedPass], list[NoiseTrace]]:
        batches: list[list[RowId]] = []
        if self._options.key is None and baseline.id_scheme == "index":
            seen = baseline.runs[0].epochs[0].batches
            batches = [batch.rows for batch in seen[:: len(seen) // _PROBED_BATCHES + 1]]
        if not all(type(row) is int for batch in batches for row in batch):
            batches = []  # Only a number's name is the index itself.
        with tempfile.TemporaryDirectory(prefix="seekloader-check-") as folder:
            job = partial(run_probed, self._options, folder, batches, perturbed)
            results, failure, _ = self._launch(self._ranks, job)
            if failure is None:
                return results[0], read_traces(folder)
        self._notes.append(f"`same-noise` was not checked: {failure.what}")
        return [], []

    def _cuts(
        self, runs: list[UnbrokenRun], baseline: Baseline, refusal: str | None
    ) -> list[CutPoint]:
        if not baseline.facts.has_state or refusal:
            stateless = "The loader has no state_dict(). A restarted run starts its epoch over."
            why = f"state_dict() raised {refusal}" if refusal else stateless
            self._notes.append(f"`resume` and `augmentation` were not checked. {why}")
            if baseline.replays is False:
                self._notes.append(
                    f"{baseline.facts.ordered_by} cannot be replayed: built again with the same "
                    "seeds, it gives another order. No loader can resume it until its shuffle is "
                    "seeded."
                )
            return []
        cuts = [cut for cut in get_args(CutPoint) if all(cut in run.states for run in runs)]
        if "mid-epoch" not in cuts:
            self._notes.append("Too few steps were read for a cut in mid-epoch.")
        even = len({len(run.epochs[1].batches) for run in runs}) == 1
        # Ranks that end on different steps have no last batch in common.
        return [cut for cut in cuts if cut != "on the last batch" or (even and baseline.whole)]

    def _resume(
        self, baseline: Baseline, runs: list[UnbrokenRun], cuts: list[CutPoint], world_size: int
    ) -> list[Finding]:
        same = world_size == self._ranks
        resumed, failures = self._resume_each(runs, cuts, world_size, baseline.id_scheme)
        if same:  # Processes that share a replica count once here too.
            kept = [any(run is other for other in baseline.runs) for run in runs]
            resumed = {cut: list(compress(ranks, kept)) for cut, ranks in resumed.items()}
        errors, refusal = [], None
        for what, failed in failures.items():
            when, failure = " or ".join(cut for cut, _ in failed), failed[0][1]
            if failure.refusal and (same or not failure.raised):
                errors.append(f"cut {when}, {_in_short(failure)}")
                refusal = refusal or failure.refusal
            elif same or not failure.raised:
                errors.append(f"cut {when}, it fails: {what.rstrip('.')}")
            else:
                self._notes.append(
                    f"Cut {when}, it refuses to resume on {world_size} ranks, so nothing is lost "
                    f"silently: {what}"
                )
        if same and any(ranks[0].empty_first for ranks in resumed.values()):
            self._notes.append(
                "A state saved on an epoch's last batch gives an empty pass first. A loop that "
                "resumes at the next epoch loses that whole epoch."
            )
        found = [judge_resumes(baseline, world_size, same, resumed, errors, refusal)]
        if same and "mid-epoch" in resumed:
            found.append(judge_values(baseline, resumed["mid-epoch"]))
        return [finding for finding in found if finding is not None]

    def _resume_each(
        self, runs: list[UnbrokenRun], cuts: list[CutPoint], world_size: int, id_scheme: IdScheme
    ) -> tuple[dict[CutPoint, list[ResumedRun]], dict[str, list[tuple[CutPoint, RankFailure]]]]:
        """A failure ends its launch, so the cuts that are left get another."""
        resumed: dict[CutPoint, list[ResumedRun]] = {}
        failures: dict[str, list[tuple[CutPoint, RankFailure]]] = {}
        left = list(cuts)
        while left:
            states = [(cut, [run.states[cut] for run in runs]) for cut in left]
            job = partial(run_resumed, self._options, states, id_scheme)
            results, failure, warnings = self._launch(world_size, job)
            self._keep(warnings, f"After a resume on {world_size} rank(s): ")
            for ranks in results:
                resumed[left.pop(0)] = ranks
            if failure is not None and left:
                failures.setdefault(failure.what, []).append((left.pop(0), failure))
                if not failure.raised:
                    break  # Each further hang would cost another timeout.
        return resumed, failures


def _in_short(failure: RankFailure) -> str:
    return f"it raises {failure.what.partition(':')[0]}" if failure.raised else failure.what


def _begin_alike(one: RecordedPass, other: RecordedPass) -> bool:
    return all(a.rows == b.rows for a, b in zip(one.batches, other.batches, strict=False))


def _limits(baseline: Baseline) -> list[str]:
    """What the unbroken run could not show."""
    notes, firsts = [], [run.epochs[0] for run in baseline.runs]
    if padding := sum(one.padding for one in firsts):
        notes.append(
            f"The loader marked {padding} more samples of epoch 0 as padding, for ranks whose "
            "shards ended first. drop_last=True or endless=True avoids them."
        )
    if baseline.facts.endless:
        return [f"The stream is endless, so {len(baseline.epochs[0])} steps stood for an epoch."]
    if not baseline.whole:
        unseen = (
            ""
            if baseline.lap and len(flatten(baseline.epochs[0])) >= 3 * baseline.lap
            else "`missing` and "
        )
        notes.append(
            f"Epochs were stopped after {len(baseline.epochs[0])} steps, so {unseen}the cuts at an "
            "epoch's end were not checked."
        )
        notes += [f"From its parts, though: {problem}" for problem in baseline.facts.problems]
    if baseline.facts.coverage in ("distinct", "repeats"):
        how = "with replacement" if baseline.coverage == "repeats" else "a part of the rows"
        notes.append(
            f"{baseline.facts.ordered_by} draws {how}, so an epoch need not hold each row once."
        )
        notes += [p for p in baseline.facts.problems if baseline.whole and p.startswith("sharded")]
    return notes
