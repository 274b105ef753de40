"""The traversal of somebody's sampler, which sees how the program gives that its epochs."""

from collections.abc import Callable, Iterator
from typing import Any

from seekloader.errors import StateError
from seekloader.ranks.binding import Binding
from seekloader.samplers.custom.calls import ProgramCall
from seekloader.samplers.custom.distributed import DistributedSampling
from seekloader.samplers.custom.epochs import Call, SamplerEpochs
from seekloader.samplers.custom.relay import Request, has_set_epoch, listen
from seekloader.samplers.custom.replay import ReplaySampling
from seekloader.samplers.mixture import MixtureSampler
from seekloader.samplers.traversal import Traversal
from seekloader.state.format import State
from seekloader.state.history import Place


class CustomTraversal(Traversal):
    sampling: ReplaySampling | DistributedSampling

    def __init__(
        self,
        sampling: ReplaySampling | DistributedSampling,
        binding: Binding,
        deals: bool,
        doubt: str | None,
    ) -> None:
        super().__init__(sampling, binding, deals, doubt)
        self._began = 0  # the latest pass's first step
        self._left: Place | None = None  # where a pass was last seen to stand in mid-epoch
        self._listen(fresh=True)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._listen(fresh=False)

    @property
    def epochs(self) -> SamplerEpochs:
        return self.sampling.epochs

    def _listen(self, fresh: bool) -> None:
        self.epochs.share(fresh)
        for sampler in self.epochs.chain:
            listen(sampler, self)

    def on_set_epoch(self, request: Request, make: Callable[[], Any]) -> Any:
        named = None if request.epoch is None else self._own_epoch(request.epoch)
        if named is not None:
            self.set_epoch(named)
        if not isinstance(sampling := self.sampling, ReplaySampling):
            return make()
        progress, chain = self.ledger.progress, self.epochs.chain
        epoch = progress.place_of_next_pass.epoch if named is None else named
        at = next(number for number, each in enumerate(chain) if each is request.sampler)
        alone = len(request.args) + len(request.kwargs) == 1
        is_plain = alone and request.epoch == self.epochs.current(epoch)

        def calls() -> list[Call]:
            """A wrapper may not pass the epoch on to the samplers inside it."""
            return [
                Call(number)
                for number, each in reversed([*enumerate(chain)][at:])
                if named is not None
                and has_set_epoch(each)
                and all(each is not reached for reached in request.reached)
            ]

        call = Call(at, None if is_plain else (request.args, request.kwargs))
        # As in torch, an epoch that the loop names again goes on from a pass that has counted.
        goes_on = progress.looping is None and progress.place_of_next_pass.step > self._began
        return sampling.call_set_epoch(
            self.binding.seed, ProgramCall(call, epoch, make, calls, goes_on)
        )

    def _own_epoch(self, number: int) -> int:
        """A resumed script may name the sampler's epoch where the saved one did so unseen."""
        progress = self.ledger.progress
        place = progress.place_of_next_pass
        wanted = place.epoch if place.position else place.epoch - 1
        shifted = wanted >= 0 and number == self.epochs.current(wanted)
        return wanted if shifted and progress.is_restored and number > place.epoch else number

    def set_epoch(self, epoch: int) -> None:
        self._note_left()
        if not self._makes_look_count(epoch):
            self._leave_restored_epoch(epoch)
        super().set_epoch(epoch)
        self._leave_epoch()
        if not (progress := self.ledger.progress).place_of_next_pass.position:
            self.epochs.named(progress.place_of_next_pass.epoch)

    def seek(self, epoch: int, position: int) -> None:
        self._leave_restored_epoch(epoch)
        super().seek(epoch, position)
        self._left = None

    def refresh(self, at_once: bool = False) -> None:
        self._leave_epoch()
        super().refresh(at_once)

    def _leave_epoch(self) -> None:
        progress = self.ledger.progress
        is_between = not (progress.place.position or (progress.open and progress.midway))
        if is_between and isinstance(self.sampling, ReplaySampling):
            self.sampling.leave(progress.place.epoch)

    def _makes_look_count(self, epoch: Any) -> bool:
        """Whether to name `epoch` shows that a pass of one batch was the end of the one before."""
        progress = self.ledger.progress.out_of_loop()
        if not (
            progress.peeking
            and isinstance(epoch, int)
            and epoch > progress.place_of_next_pass.epoch
        ):
            return False
        return progress.named(epoch).place_of_next_pass.step > progress.place_of_next_pass.step

    def _leave_restored_epoch(self, epoch: Any) -> None:
        """The saved run began a later epoch from where the sampler stood in this one."""
        progress = self.ledger.progress
        if isinstance(self.sampling, ReplaySampling) and progress.is_restored:
            place = progress.place_of_next_pass
            if place.position and isinstance(epoch, int) and epoch > place.epoch:
                self.sampling.catch_up(self.binding.seed, place)

    def begin(self, peek_steps: int = 1) -> bool:
        self._note_left()
        self._follow_assignment()
        self._refuse_gap_in_mixture()
        has_batches = super().begin(peek_steps)
        progress = self.ledger.progress
        self._began, place = progress.cursor.step, progress.cursor
        starts = has_batches and (not place.position or progress.is_sought)
        if starts and isinstance(self.sampling, DistributedSampling):
            self.sampling.begin(place.epoch)
        return has_batches

    def _note_left(self) -> None:
        progress, latest = self.ledger.progress, self.ledger.entry.latest
        if progress.midway and not progress.peeking and latest and not latest.ends_pass:
            self._left = progress.cursor

    def _refuse_gap_in_mixture(self) -> None:
        """Inside a wrapper, a mixture cannot learn where an epoch was left, to go on from there."""
        left, place = self._left, self.ledger.progress.place_of_next_pass
        if left is None or place.step != left.step or place.epoch <= left.epoch:
            return
        top, chain = self.epochs.chain[0], self.epochs.chain
        reads_on = isinstance(top, Iterator)
        if not reads_on and any(isinstance(each, MixtureSampler) for each in chain):
            raise RuntimeError(
                f"Epoch {left.epoch} was left early, and a MixtureSampler that is run by "
                f"{type(top).__name__} cannot go on from there, so its sources would skip rows. "
                "Give it to the loader itself, as sampler=, or set its num_samples so that each "
                f"epoch is run to its end. To skip them, call loader.seek({place.epoch})."
            )

    def _follow_assignment(self) -> None:
        """At a restored place, an assignment does what `set_epoch` does."""
        progress = self.ledger.progress
        place = progress.place_of_next_pass
        if not (place.position and progress.is_restored and self.epochs.is_known):
            return
        saved, setup = self.epochs.current(place.epoch), self.epochs.upcoming(place.epoch)
        if (number := setup.number(place.epoch)) < saved:
            raise StateError(
                f"The sampler's epoch was set to {number} after a state was loaded that stands at "
                f"position {place.position} of its epoch {saved}, so samples would be repeated. "
                "Assign the epoch before load_state_dict(), or start the loop at the restored one."
            )
        if number > saved:
            self._leave_restored_epoch(place.epoch + 1)
            super().set_epoch(place.epoch + 1)
            self.epochs.follow(place.epoch + 1, setup)

    def seed_for_counting(self, place: Place) -> int:
        binding, sampling = self.binding, self.sampling
        undrawn = binding.fixed_seed is None and binding.drawn.value is None and not place.position
        if undrawn and isinstance(sampling, ReplaySampling):
            return binding.seed if sampling.sampler.draws_to_count(place.epoch) else 0
        return super().seed_for_counting(place)

    def restore(self, state: State) -> None:
        """A dataset may have had no length yet when the state was saved, or have none now."""
        size = self.sampling.identity().size
        if isinstance(self.sampling, ReplaySampling) and not (size and state.identity.size):
            state = state._replace(identity=state.identity._replace(size=size))
        super().restore(state)
