"""What a pass over a stream looks out for."""

from collections.abc import Sequence

from seekloader.errors import Notices
from seekloader.streams.state import ReaderState
from seekloader.workers.options import Options
from seekloader.workers.reader import Result


class Checks:
    """One pass's. Unless it `compares`, it only passes the readers' warnings on."""

    def __init__(self, notices: Notices, name: str, options: Options, compares: bool) -> None:
        self._notices, self._name, self._compares = notices, name, compares
        self._options = options
        self._censuses: set[int] = set()

    def inspect(self, result: Result, marks: Sequence[ReaderState]) -> None:
        """`marks` are those of all readers, to hold this one's rows against."""
        note, mark = result.note, result.state.mark
        for cause, message in note.warnings:
            self._notices.warn_once(cause, message)
        if not self._compares:
            return
        others = [m for reader, m in enumerate(marks) if reader != result.worker and m.batches]
        repeats = mark.batches == 1 and any(self._begin_alike(mark, m, note.drew) for m in others)
        if repeats or note.census in self._censuses:
            raise RuntimeError(
                f"Several workers yield the same samples of {self._name}, so an epoch repeats "
                "them. Split the data in __iter__ by torch.utils.data.get_worker_info(), or use "
                "num_workers=1. If that is what you mean, pass checks=False."
            )
        if note.census is not None:
            self._censuses.add(note.census)

    def _begin_alike(self, mark: ReaderState, other: ReaderState, drew: bool) -> bool:
        if mark.opening.blind or (mark.ahead and {mark.past} == set(mark.ahead)):
            return False  # Rows that cannot be told from each other show nothing.
        if other.opening == mark.opening:
            return True
        # Noise differs by worker, so integers and text that vary are taken at their word.
        ours, theirs = ([each[:2] for each in (m.opening, *m.ahead)] for m in (mark, other))
        return mark.telling and ours == theirs and (drew or bool(self._options.noise.found()))
