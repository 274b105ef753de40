"""What a pass on several ranks must make sure of in its first steps."""

from typing import Any

from seekloader.ranks.handshake import Handshake
from seekloader.ranks.store import board_of
from seekloader.sources.source import Source
from seekloader.state.ledger import Handout

_LOOK = 3  # batches that one rank may take by itself
_MOST_UNCHECKED = 8  # steps, in passes that are all left as early as that


class RankCheck:
    """One for each loader. It follows the latest pass."""

    def __init__(self) -> None:
        self._handshake: Handshake | None = None
        self._facts: dict[str, Any] | None = None
        self._steps = self._checked_at = 0
        self._has_ended = self._seed_was_shared = self._may_be_alone = False
        self._follows_whole_pass = self._is_confirmed = False
        self._interrupted_at: tuple[int, ...] | None = None
        self.is_done = False
        """Whether the rest of this pass needs no check."""

    def __reduce__(self) -> tuple[Any, ...]:
        return RankCheck, ()

    def before(self, source: Source) -> None:
        """A pass is about to begin, which may be the loader's first use."""
        self._seed_was_shared = source.binding.drawn.is_shared
        source.binding.begin_pass()

    def begin(self, source: Source) -> None:
        progress = source.ledger.progress
        # After an error, one rank may begin again where it was while the others run on.
        if self._interrupted_at == progress.cursor[:3] and self._handshake is not None:
            return
        if self._handshake is not None and not (self._steps > 1 and progress.announced):
            self._handshake.withdraw()  # To leave that pass has moved this rank's epoch.
        self._follows_whole_pass = self._has_ended
        ranks = source.topology
        compares = source.checks and source.binding.is_split and ranks.world_size > 1
        self._facts = source.shared_facts() if compares and board_of(ranks) else None
        self._may_be_alone = source.ends_unevenly and progress.cursor.position > 0
        if self._is_confirmed:
            self._checked_at, self._is_confirmed = progress.cursor.step, False
        self._steps, self._has_ended, self.is_done, self._interrupted_at = 0, False, False, None

    def step(self, source: Source, step: Handout) -> None:
        """Before a batch is handed over. If it raises, it does so again for the same batch."""
        steps, binding = self._steps + 1, source.binding
        if steps == 1:
            if source.follows_seed():
                binding.need_one_seed()
            self._sign(source, step.span.last)
        elif steps == 2:
            if self._handshake is not None:
                self._handshake.go_on()
            binding.drawn.keep()
            binding.need_ranks()
            if binding.is_undecided and (what := source.ambiguous()):
                binding.need_decision(f"and with {what} a script may mean either")
        # An epoch's only batch may be a look too. Its end is seen by `finish`.
        is_last = step.ends_pass and (steps > 1 or not step.span.last)
        if is_last or steps > _LOOK or self._unchecked(source) >= _MOST_UNCHECKED:
            self.confirm(source)
            self.is_done = steps > 1
        self._steps = steps

    def _unchecked(self, source: Source) -> int:
        start, step = source.ledger.progress.start, source.ledger.progress.cursor.step
        return step - max(self._checked_at, start.step if start else 0)

    def finish(self, source: Source) -> None:
        """This rank has had its part of the epoch."""
        if not self.is_done:
            if not self._steps:
                self._sign(source, at_end=True)
            source.binding.drawn.keep()
            source.binding.need_ranks()
            self.confirm(source)
        self.is_done = self._has_ended = True

    def interrupt(self, source: Source) -> None:
        self._interrupted_at = source.ledger.progress.cursor[:3]

    def leave(self, source: Source) -> None:
        """The pass's iterator has been dropped."""
        progress = source.ledger.progress
        if not progress.peeking:
            return
        if self._handshake is not None:
            self._handshake.withdraw()
        if not self._seed_was_shared:
            source.binding.drawn.release(looked=True)

    def _sign(self, source: Source, at_end: bool) -> None:
        before, self._handshake = self._handshake, None
        # A rank with no part in an epoch's uneven last step may have been saved past it.
        if self._facts is None or (at_end and self._may_be_alone):
            return
        facts, binding = self._facts | source.first_step_facts(), source.binding
        required = binding.sampler_topology is None
        self._handshake = Handshake(source.topology, facts, binding.seed, required)
        was_left = before is not None and before.has_agreed and not self._follows_whole_pass
        if before is not None and was_left and before.digest == self._handshake.digest:
            self._handshake = before  # This rank begins again what the others may be running.
            return
        self._handshake.sign()
        if before is not None and not source.ledger.progress.announced:
            self._handshake.follow(before)

    def confirm(self, source: Source) -> None:
        """The pass is no look. Raise if the ranks differ."""
        try:
            if self._handshake is not None:
                self._handshake.confirm()
        except RuntimeError:
            source.binding.drawn.release()  # The ranks may have taken different slots.
            raise
        self._is_confirmed = True
