"""What a pass on several ranks must make sure of in its first steps."""

from typing import Any

from seekloader.ranks.handshake import Agreement, Handshake
from seekloader.sources.run import Run
from seekloader.sources.source import Pass, Source
from seekloader.state.ledger import BatchInfo

_LOOK = 3  # batches that one rank may take by itself
_MOST_UNCHECKED = 8  # steps, in passes that are all left as early as that


class RankCheck:
    """One for each loader. It follows the latest pass."""

    def __init__(self) -> None:
        self.reset(regrouped=False)

    def reset(self, regrouped: bool = True) -> None:
        """Forget all that was said to other ranks, as when they are others now."""
        self._agreement = Agreement()
        self._compares, self._is_regrouped = False, regrouped
        self._steps = self._checked_at = self._batch_size = 0
        self._has_ended = self._may_be_alone = False
        self._follows_whole_pass = self._is_confirmed = False
        self._interrupted_at: tuple[int, ...] | None = None
        self.is_done = False
        """Whether the rest of this pass needs no check."""

    def __reduce__(self) -> tuple[Any, ...]:
        return RankCheck, ()

    def before(self, run: Run) -> None:
        """A pass is about to begin, which may be the loader's first use."""
        self._agreement.begin(run.binding)

    def begin(self, source: Source) -> None:
        run, progress = source.run, source.run.ledger.progress
        # After an error, one rank may begin again where it was while the others run on.
        if self._interrupted_at == progress.cursor.point and self._agreement.is_signed:
            return
        if not (self._steps > 1 and progress.announced):
            self._agreement.withdraw()  # To leave that pass has moved this rank's epoch.
        self._follows_whole_pass = self._has_ended
        self._compares = run.compares_ranks
        # Ranks with lanes left cannot tell that this one has none, and wait for it to sign.
        is_midway = run.tail == "exact" and progress.cursor.position > 0
        self._may_be_alone = is_midway and source.describe().resume != "shards"
        if self._is_confirmed:
            self._checked_at, self._is_confirmed = progress.cursor.step, False
        self._steps, self._has_ended, self.is_done, self._interrupted_at = 0, False, False, None

    def step(self, source: Source, running: Pass, step: BatchInfo) -> None:
        """Before a batch is handed over. If it raises, it does so again for the same batch."""
        steps, run, binding = self._steps + 1, source.run, source.run.binding
        if steps > 1 and self._compares and step.layout.batch_size != self._batch_size:
            self._compare_sizes(source, step)
        self._batch_size = step.layout.batch_size
        if steps == 1:
            if binding.may_draw_apart and source.describe().follows_seed:
                binding.need_one_seed()
            self._sign(run, running, step.span.last)
        elif steps == 2:
            self._agreement.go_on(binding)
            binding.need_ranks()
            if binding.is_undecided and (what := source.describe().ambiguous):
                binding.need_decision(f"and with {what} a script may mean either")
        # An epoch's only batch may be a look too. Its end is seen by `finish`.
        is_last = step.ends_pass and (steps > 1 or not step.span.last)
        if is_last or steps > _LOOK or self._unchecked(run) >= _MOST_UNCHECKED:
            self.confirm(run)
            self.is_done = steps > 1
        self._steps, self._is_regrouped = steps, False

    def replanned(self) -> None:
        """The next step may have another batch size."""
        self.is_done = False

    def _compare_sizes(self, source: Source, step: BatchInfo) -> None:
        """Ranks that cut one order in different sizes would lose rows until the next pass."""
        run = source.run
        if step.layout.world_size == 1 or (run.tail == "exact" and _may_lack_ranks(source, step)):
            return
        self.confirm(run)
        facts = {"step at which the batch size changes": step.step}
        facts["batch size"] = step.layout.batch_size
        required = run.binding.sampler_topology is None
        Handshake(run.topology, facts, run.binding.seed, required).confirm()

    def _unchecked(self, run: Run) -> int:
        start, step = run.ledger.progress.start, run.ledger.progress.cursor.step
        return step - max(self._checked_at, start.step if start else 0)

    def finish(self, run: Run, running: Pass) -> None:
        """This rank has had its part of the epoch."""
        # If no step is left for new ranks, one that joins them starts in the next epoch.
        if not (self.is_done or self._is_regrouped):
            if not self._steps:
                self._sign(run, running, at_end=True)
            self._agreement.go_on(run.binding)
            run.binding.need_ranks()
            self.confirm(run)
        self.is_done = self._has_ended = True

    def interrupt(self, run: Run) -> None:
        self._interrupted_at = run.ledger.progress.cursor.point

    def leave(self, run: Run) -> None:
        """The pass's iterator has been dropped."""
        if run.ledger.progress.peeking:
            self._agreement.end_look(run.binding)

    def _sign(self, run: Run, running: Pass, at_end: bool) -> None:
        # A rank with no part in an epoch's uneven last step may have been saved past it.
        compares = self._compares and not (at_end and self._may_be_alone)
        self._agreement.sign(
            run.binding,
            running.facts() if compares else None,
            required=run.binding.sampler_topology is None,
            announced=run.ledger.progress.announced,
            may_rejoin=not self._follows_whole_pass,
        )

    def confirm(self, run: Run) -> None:
        """The pass is no look. Raise if the ranks differ."""
        self._agreement.confirm(run.binding)
        self._is_confirmed = True


def _may_lack_ranks(source: Source, step: BatchInfo) -> bool:
    """Whether, without padding, some rank may have no batch in this step, and so never come."""
    parts = len(step.span.ends) if step.layout.split == "whole" else step.span.size
    # A rank's lanes can end long before those of the others.
    return parts < step.layout.world_size or source.describe().resume == "shards"
