"""`check_loader`: run a loader on real ranks, cut and resume it, and report what goes wrong."""

import pickle
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from seekloader.errors import whole_number
from seekloader.tools.audit.baseline import Baseline, flatten, steps_within
from seekloader.tools.audit.epoch_faults import judge_epochs
from seekloader.tools.audit.launch import ImportedFunction, Launcher, RankFailure, can_fork
from seekloader.tools.audit.noise import check_noise
from seekloader.tools.audit.report import Finding, Report, cause_and_fix
from seekloader.tools.audit.resume_faults import check_resumes
from seekloader.tools.audit.runs import CheckOptions, UnbrokenRun, run_single_rank, run_unbroken

_MAX_RANKS = 64
_SOME_STEPS = 32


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

    The loader is read for two epochs on real ranks, and then resumed from the middle and the end of
    an epoch, on the same ranks and on others.

    Each rank's global generators get a seed of their own, the same in every run. Before each epoch,
    `set_epoch` is called on the loader, or else on its samplers and dataset. With
    `auto_commit=False`, each batch is committed at once. New rank r loads the state of old rank r
    modulo `ranks`.

    A map-style row is known by its index. If the dataset differs by rank, it is known by its index
    under any `Subset`, or else by its content. Data that goes through all its rows again and again
    is judged by laps: no row may come twice in the first half lap, and each must come in three.

    Args:
        make_loader: Takes no arguments and returns any loader. It is called on each rank, on CPU,
            with a gloo process group in place. Text such as "train:make_loader" names a function.
        ranks: How many ranks to run.
        resume_ranks: Resuming is tried on `ranks`, and on this many too. By default one more,
            unless `ranks` is 1.
        key: Returns a sample's id. Iterable datasets need one. A key that cannot take a sample is
            given the batch, and returns an id for each sample.
        max_steps: Reads no more than this many steps of an epoch.
        set_epoch: Whether the loop calls `set_epoch` before each epoch, where there is one.
        timeout: Seconds without progress after which the ranks count as hung.
        progress: Is called with what the ranks are doing, several times a second.

    Returns:
        A `Report`. In a test, write `assert report.ok, report`.

    Raises:
        RuntimeError: The factory or its loader raised, died or hung before any resume. An error
            of seekloader's own is a finding instead.

    Example::

        >>> def make_loader():
        ...     return seekloader.DataLoader(range(96), batch_size=4, shuffle=True, shard=True)
        >>> seekloader.check_loader(make_loader).ok
        True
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
    key = None if key is None else _function("key", key)
    options = CheckOptions(factory, key, ranks, max_steps, set_epoch)
    return _check(Launcher(timeout, progress), options, resume_ranks)


def _function(name: str, given: Callable[..., Any] | str) -> Callable[..., Any]:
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
    return given


def _check(launcher: Launcher, options: CheckOptions, resume_ranks: int) -> Report:
    results, failure = launcher.run(options.ranks, partial(run_unbroken, options), warn_as="")
    if failure is not None:
        title = f"The loader does not run on {options.ranks} rank(s)."
        notes = ["Nothing else was checked."]
        return Report(title, [_refused(failure)], notes, "", [*launcher.warnings.values()])
    baseline = _baseline(launcher, options, results[0])
    steps = baseline.epochs[0]
    if not flatten(steps):
        raise CheckError("The loader gave no batch on any rank, so there is nothing to check.")
    findings = judge_epochs(baseline) + check_noise(launcher, options, baseline)
    baseline.notes += _limits(baseline)
    if baseline.lap is not None and not baseline.whole:  # A few laps show as much as thousands.
        enough = len(steps_within(steps, 4 * baseline.lap)) + _SOME_STEPS
        options = replace(options, max_steps=min(enough, len(steps)))
    findings += check_resumes(launcher, options, baseline, resume_ranks, bool(findings))
    summary = (
        f"{baseline.facts.ordered_by} on {options.ranks} rank(s): {len(flatten(steps))} samples "
        f"in {len(steps)} steps {'an epoch' if baseline.whole else 'read of each epoch'}."
    )
    return Report(summary, findings, baseline.notes, baseline.map(), [*launcher.warnings.values()])


def _refused(failure: RankFailure) -> Finding:
    if failure.refusal is None:
        raise CheckError(str(failure))
    summary = f"On rank {failure.rank}, while {failure.doing}, {failure.in_short}."
    return Finding("refused", summary, {}, [], *cause_and_fix(failure.refusal))


def _baseline(launcher: Launcher, options: CheckOptions, runs: list[UnbrokenRun]) -> Baseline:
    """The factory is also run alone, if its loader's parts do not show what an epoch holds."""
    coverage, id_scheme, keyed = runs[0].facts.coverage, runs[0].id_scheme, options.key is not None
    by_index = id_scheme == "index" and not keyed
    if coverage in ("distinct", "repeats") or (coverage == "all" and by_index):
        return Baseline(runs, None, keyed)
    whole = all(one.whole for run in runs for one in run.epochs)
    # Reading more than all ranks together, it meets any repeats that chance gave them.
    limit = 4 * sum(len(run.epochs[0].batches) + 1 for run in runs)
    results, failure = launcher.run(1, partial(run_single_rank, options, id_scheme, whole, limit))
    baseline = Baseline(runs, None if failure else results[0][0], keyed)
    if failure is not None:
        baseline.notes.append(
            "The factory does not work on one rank, so what an epoch should hold is a guess, and "
            f"missing rows may go unseen ({failure.what})"
        )
    return baseline


def _limits(baseline: Baseline) -> list[str]:
    """What the unbroken run could not show."""
    notes, facts, steps = [], baseline.facts, baseline.epochs[0]
    if facts.endless:
        return [f"The stream is endless, so {len(steps)} steps stood for an epoch."]
    if padding := sum(run.epochs[0].padding for run in baseline.runs):
        notes.append(
            f"The loader marked {padding} more samples of epoch 0 as padding, for ranks whose "
            "shards ended first. drop_last=True or endless=True avoids them."
        )
    if not baseline.whole:
        unseen = (
            "" if baseline.lap and len(flatten(steps)) >= 3 * baseline.lap else "`missing` and "
        )
        notes.append(
            f"Epochs were stopped after {len(steps)} steps, so {unseen}the cuts at an epoch's end "
            "were not checked."
        )
        notes += [f"From its parts, though: {problem}" for problem in facts.problems]
    if facts.coverage in ("distinct", "repeats"):
        how = "with replacement" if facts.coverage == "repeats" else "a part of the rows"
        notes.append(f"{facts.ordered_by} draws {how}, so an epoch need not hold each row once.")
        notes += [p for p in facts.problems if baseline.whole and p.startswith("sharded")]
    return notes
