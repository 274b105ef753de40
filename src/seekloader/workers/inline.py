"""Running a reader in the loop's own process."""

from collections.abc import Iterator
from operator import call
from typing import Any, NamedTuple

from seekloader.objects.values import copy_of, same
from seekloader.seeding.rng import borrowing
from seekloader.workers.options import Options
from seekloader.workers.pinning import Pinner
from seekloader.workers.reader import Plan, Reader, Result


class _Kept(NamedTuple):
    batch: Any
    copy: Any


class _Port(NamedTuple):
    dataset: Any

    def keep(self, batch: Any, fresh: bool) -> Any:
        return batch if fresh else _Kept(batch, copy_of(batch, shared=self.dataset))

    def beat(self) -> None:
        pass


def run_inline(options: Options, reader: Reader, plan: Plan, state: Any) -> Iterator[Result]:
    """Do each piece of work when its result is asked for."""
    run = borrowing if options.rng is not None and reader.draws else call
    pin, port = Pinner() if options.pin_memory else None, _Port(options.dataset)
    reader.start(state)

    def results(state: Any) -> Iterator[Result]:
        """As a generator, it turns a stray StopIteration into an error."""
        for worker, work in plan:
            batch, update, note = run(reader.read, work, port)
            if type(batch) is _Kept:
                # The loop gets the dataset's very objects, unless they were overwritten.
                batch = batch.batch if same(*batch) else batch.copy
            holder, state = [batch if pin is None else pin(batch)], reader.follow(state, update)
            del batch
            yield Result(work, worker, holder, state, note)

    return results(state)
