"""`auto_commit=False` for any kind of data: the state from before each open step is kept.

That only allows commits in order. A table records its open rows instead, where it can.
"""

import json
from collections.abc import Iterator

from seekloader.orders.dealing import Step
from seekloader.sources.source import Offer, Source
from seekloader.state.commits import OpenStep, SavePoint
from seekloader.state.format import State
from seekloader.state.history import Place
from seekloader.state.ledger import Ledger

_ROW_BYTES = 32  # what an index takes in a list


def record(source: Source, span: Step, size: int) -> None:
    """A step is about to be handed over, with `size` places in this rank's batch."""
    ledger = source.run.ledger
    assert ledger.commits is not None
    place, draft = ledger.progress.cursor, source.save()
    held = draft.held
    cost = len(json.dumps([held.extra, held.ranks])) // _ROW_BYTES if isinstance(held, State) else 0
    step = OpenStep(place.step, SavePoint(place, draft), size, None, cost)
    ledger.commits.record(step, place.after(span))


def recorded(source: Source, steps: Iterator[Offer]) -> Iterator[Offer]:
    """`steps`. If they have to be committed, each is put on record as open."""

    def opened(offer: Offer) -> Offer:
        record(source, offer.info.span, len(offer.info.indices))
        return offer

    return steps if source.run.ledger.commits is None else map(opened, steps)


def committed_state(source: Source) -> State:
    """The source's state, unless it is to be the one that was kept before the oldest open step."""
    ledger = source.run.ledger
    if ledger.commits is None:
        return source.save().state(source)
    ledger.commits.check_use(saving=True)
    while True:
        progress = ledger.progress
        oldest = _oldest_unlisted(ledger, progress.place)
        state: State = (oldest.before.kept if oldest else source.save()).state(source)
        if oldest or progress is ledger.progress:  # Another thread may be taking batches.
            return state._replace(committers=source.run.topology.world_size)


def need_commits(source: Source, what: str) -> None:
    """A state that is taken back to before the open steps would lose a change made now."""
    ledger = source.run.ledger
    if _oldest_unlisted(ledger, ledger.progress.place_to_move_from):
        raise RuntimeError(
            f"{what} cannot be saved while steps are open: "
            f"{source.describe().in_order_because} Commit them first."
        )


def _oldest_unlisted(ledger: Ledger, place: Place) -> OpenStep | None:
    steps = ledger.commits.log.open_before(place.step) if ledger.commits else ()
    return steps[0] if steps and steps[0].dealt is None else None
