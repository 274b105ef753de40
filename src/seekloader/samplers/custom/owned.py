"""The random generators that a custom sampler owns, wherever it keeps them."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from seekloader.objects.copies import is_only_referred_to
from seekloader.objects.generators import find_generators, get_state, same_state, set_state

States = dict[str, Any]
"""Generators' states, by the way from the sampler to each."""


class OwnedGenerators:
    """Only those that the sampler has been seen to draw from are saved, or ever set.

    A sampler may hold on to a whole training script, whose generators are none of our business.
    """

    def __init__(self, sampler: Any, others: list[Any], searched: bool) -> None:
        self._sampler, self._others, self._searched = sampler, others, searched
        self._found: dict[str, Any] | None = None
        self._aside: list[tuple[Any, Any]] = []
        self.drawn: frozenset[str] = frozenset()

    def __getstate__(self) -> dict[str, Any]:
        return {
            **self.__dict__,
            "_found": None,
        }  # A copy of a module's generator would be of no use.

    def find(self) -> dict[str, Any]:
        """Look again, since samplers replace their generators."""
        found = find_generators(self._sampler, _is_skipped) if self._searched else {}
        self._found = {path: each for path, each in found.items() if each not in self._others}
        return self._found

    def found(self) -> dict[str, Any]:
        return self.find() if self._found is None else self._found

    def get(self, undrawn_too: bool = False) -> States:
        found = self.found().items()
        with self.apart():
            return {path: get_state(g) for path, g in found if undrawn_too or path in self.drawn}

    def only_drawn(self, states: States | None) -> States:
        return {path: state for path, state in (states or {}).items() if path in self.drawn}

    def set(self, states: States | None) -> None:
        with self.apart():
            for path, state in self.only_drawn(states).items():
                if path in self.found():
                    set_state(self.found()[path], state)

    def watch(self, code: Callable[..., Any], *args: Any) -> Any:
        """Run the sampler's code, and note what it draws from."""
        if not (found := self.found()):
            return code(*args)
        with self.apart():
            before = [(p, g, get_state(g)) for p, g in found.items() if p not in self.drawn]
            try:
                return code(*args)
            finally:
                self.drawn |= {p for p, g, state in before if not same_state(state, get_state(g))}

    def undoer(self) -> Callable[[], bool]:
        """What undoes all draws from now on, also from `others`, and says if there were any."""
        with self.apart():
            before = [(each, get_state(each)) for each in (*self.found().values(), *self._others)]

        def undo() -> bool:
            with self.apart():
                pairs = zip(before, _exchange(before), strict=True)
                return not all(same_state(old, new) for (_, old), (_, new) in pairs)

        return undo

    def part_from(self, original: "OwnedGenerators") -> None:
        """For a copy of a sampler, which shares the generators in modules, classes and closures."""
        theirs, self.drawn = original.find(), original.drawn
        with original.apart():
            shared = [each for path, each in self.find().items() if each is theirs.get(path)]
            self._aside = [(generator, get_state(generator)) for generator in shared]

    def apart(self) -> AbstractContextManager[None]:
        """A context in which shared generators have this copy's states, not the original's."""
        return self._exchanged() if self._aside else nullcontext()

    @contextmanager
    def _exchanged(self) -> Iterator[None]:
        own, self._aside = self._aside, []
        theirs = _exchange(own)
        try:
            yield
        finally:
            self._aside = _exchange(theirs)


def _exchange(states: list[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
    before = [(generator, get_state(generator)) for generator, _ in states]
    for generator, state in states:
        set_state(generator, state)
    return before


def _is_skipped(part: Any) -> bool:
    return is_only_referred_to(part) or str(type(part).__module__).startswith("seekloader.")
