"""The readers' batches in torch's order: each reader in turn, less those that have ended."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from seekloader.sources.fingerprints import Fingerprint
from seekloader.streams.state import ReaderState, SkippedError
from seekloader.workers.reader import Plan, Result


def ask_in_turn(running: list[int], load: Callable[[int], int] | None) -> Plan:
    """Ask for batches while any reader runs. Given `load`, ask the one with the least to do."""
    while running:
        for reader in running.copy() if load is None else [min(running, key=load)]:
            yield reader, None


@dataclass
class Reports:
    """What the readers have said in one pass, for the source to look up."""

    drew: bool = False
    sample: Fingerprint | None = None
    failed: tuple[int, SkippedError] | None = None
    """The reader whose error has been raised, and where."""


class RoundRobin:
    """It takes each reader off `running` as that one ends."""

    def __init__(
        self,
        results: Iterator[Result],
        marks: Sequence[ReaderState],
        running: list[int],
        in_order: bool,
    ) -> None:
        self.marks = list(marks)
        """Each reader's place after the results that have been taken."""
        self.reports = Reports()
        self._results, self._running, self._in_order = results, running, in_order
        self._waiting: list[deque[Result]] = [deque() for _ in marks]
        self._error: Exception | None = None

    def take(self) -> Result | None:
        while self._running:
            reader = self._whose_turn()
            while not self._waiting[reader]:
                self._receive()
                reader = reader if self._in_order else self._whose_turn()
            result = self._pop(reader)
            if result.note.positions:
                return result
            while result.note.failure is not None:  # The error itself is that reader's next answer.
                self.reports.failed = reader, result.note.failure
                self._receive()
        return None

    def more(self) -> bool:
        """Whether `take` has another batch, or an error to raise."""
        try:
            while self._running:
                # A reader says when it has ended, so only one that has not begun is in doubt.
                for reader in self._running:
                    if self.marks[reader].batches:
                        return True
                while not self._waiting[reader := self._running[0]]:
                    self._receive()
                if (note := self._waiting[reader][0].note).positions or note.failure:
                    return True
                self._pop(reader)
        except Exception as error:
            self._error = error
            return True
        return False

    def _whose_turn(self) -> int:
        running = self._running
        if len(running) == 1:
            return running[0]
        if not self._in_order:
            return max(running, key=lambda reader: len(self._waiting[reader]))
        marks = self.marks
        return min(running, key=lambda reader: marks[reader].batches + len(marks[reader].failures))

    def _receive(self) -> None:
        if self._error is not None:
            raise self._error
        result = next(self._results)
        self._waiting[result.worker].append(result)

    def _pop(self, reader: int) -> Result:
        result = self._waiting[reader].popleft()
        self.marks[reader] = mark = result.state.mark
        if result.note.drew or mark.batches <= 1:
            self.reports.drew |= result.note.drew
            self.reports.sample = self.reports.sample or result.note.sample
        if mark.sequel is not None:
            self._running.remove(reader)
        return result
