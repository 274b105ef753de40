"""Putting a fit's place in a checkpoint, with the states of all ranks where they differ."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from seekloader.integrations._base import of_all_ranks
from seekloader.integrations._patching import Patches
from seekloader.integrations.lightning import _record
from seekloader.integrations.lightning._adoption import ranks_can_talk
from seekloader.integrations.lightning._fit import Fit
from seekloader.state.format import decode, is_state

_INTERRUPTED = (
    "after an exception they cannot be asked. To save then, use OnExceptionCheckpoint or "
    "ModelCheckpoint(save_on_exception=True), for which they exchange their states at each step."
)
_NO_GROUP = "there is no process group to ask them through. Have the strategy start one."


class Place(NamedTuple):
    saved: _record.Saved
    per_rank: bool = False
    """Whether the states hold only this rank's part of something that differs by rank."""

    def write(self, trainer: Any, checkpoint: dict[str, Any]) -> None:
        saved = self.saved
        if self.per_rank and ranks_can_talk(trainer.strategy) and not trainer.interrupted:
            saved = saved._replace(states=of_all_ranks(saved.states, saved.record.total))
        elif self.per_rank and any(is_state(each) and decode(each).ranks for each in saved.states):
            once, cause = Patches(), _INTERRUPTED if trainer.interrupted else _NO_GROUP
            once.around(trainer.strategy, "save_checkpoint", partial(_save_and_raise, once, cause))
        _record.write(checkpoint, saved)


class LostPlace(NamedTuple):
    """The fit has ended, and its place could not be taken."""

    cause: str

    def write(self, trainer: Any, checkpoint: dict[str, Any]) -> None:
        raise RuntimeError(
            f"The loader's place cannot be saved: {self.cause} To save the model alone, pass "
            "weights_only=True."
        )


def place_of(fit: Fit, trainer: Any) -> Place | None:
    if (saved := fit.saved()) is None:
        return None
    if fit.pending is not None or fit.epoch is None or not fit.epoch.loaders.per_rank:
        return Place(saved)
    shared = fit.epoch.shared(saved) if trainer.interrupted else None
    return Place(saved._replace(states=shared)) if shared else Place(saved, per_rank=True)


def _save_and_raise(
    once: Patches, cause: str, lightnings: Callable[..., None], *args: Any, **kwargs: Any
) -> None:
    """The weights of a run that has failed are worth having all the same."""
    once.undo()
    lightnings(*args, **kwargs)
    raise RuntimeError(
        "The checkpoint has been written with this rank's place in the data alone, so a resume may "
        f"refuse it. The other ranks have places of their own, and {cause}"
    )
