"""Which shards a state is of, and whether a stream has those."""

from itertools import combinations

from seekloader.errors import START_OVER, StateError, damaged, whole_number
from seekloader.sharded.shard_names import Traits, details, difference, name_of
from seekloader.sharded.stream import MixedStream, ShardedStream, Shards
from seekloader.state.format import SHARDED, Identity, State, check_identity


def of(stream: ShardedStream) -> Identity:
    sources = stream._sources
    params = {
        "endless": stream.endless,
        "mixed": isinstance(stream, MixedStream),
        "shuffle": [source.shuffle for source in sources],
        "window": [source.window for source in sources],
        "shards": [len(source.shards) for source in sources],
        "names": [source.summary for source in sources],
    }
    return Identity(SHARDED, sum(len(source.shards) for source in sources), params)


def saved_sizes(state: State, stream: ShardedStream, appended: bool) -> list[int]:
    """How many shards each source had. Raises unless they are this stream's, or its first."""
    saved, here = state.identity, of(stream)
    if saved.kind != SHARDED:
        check_identity(saved, here)
    try:
        sizes = [whole_number("shards", size, 1) for size in saved.params["shards"]]
        names = [str(name) for name, _ in zip(saved.params["names"], sizes, strict=True)]
        traits = [Traits(int(size), str(words)) for size, words in state.extra.get("traits", ())]
        digests = [str(digest) for digest in state.extra.get("details", ())]
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        raise damaged("its parameters do not describe a sharded stream") from error
    count, sources = len(sizes), stream._sources
    if count != len(sources) and not (appended and 0 < count < len(sources)):
        raise StateError(
            f"This state was saved for {count} source(s), but this stream has {len(sources)}. A "
            f"mixture may get new sources at its end, with appended=True. {START_OVER}"
        )
    for number, (source, size, summary) in enumerate(zip(sources, sizes, names, strict=False)):
        _check_shards(source, size, summary, appended, f"source {number}" * (count > 1))
    for source, size, digest in zip(sources, sizes, digests, strict=False):
        if digest != (
            source.details if size == len(source.shards) else details(source.shards[:size])
        ):
            raise StateError(
                "This state was saved for another list of shards: each begins as it did, such as "
                f"{name_of(source.shards[0])!r}, but some go on with other items. Pass the shards "
                f"of the saved run, with their items in the same order. {START_OVER}"
            )
    params = {k: v[:count] if isinstance(v, list) else v for k, v in here.params.items()}
    check_identity(saved, Identity(SHARDED, sum(sizes), params | {"shards": sizes, "names": names}))
    _check_places(sources, traits[:count], sizes, names)
    return sizes


def _check_shards(source: Shards, size: int, summary: str, appended: bool, which: str) -> None:
    shards = source.shards
    if summary == source.summary and size == len(shards):
        return
    advice = "Pass the shards of the saved run, in their order."
    if (found := difference(shards, size, summary)) is None:
        if appended:
            return
        found = f"those from {name_of(shards[size])!r} on are new"
        advice = "To take them in, call load_state_dict(state, appended=True)."
    raise StateError(
        f"This state was saved for another list of shards: {which or 'the stream'} had {size} and "
        f"has {len(shards)}, and {found}. {advice} {START_OVER}"
    )


def _check_places(
    sources: tuple[Shards, ...], traits: list[Traits], sizes: list[int], names: list[str]
) -> None:
    """Data may move, so other traits prove nothing, unless they fit better with two exchanged."""

    def gain(now: int, then: int) -> int:
        if then >= len(traits):
            return 0
        likeness = traits[then].likeness
        return likeness(sources[now].traits) - likeness(sources[then].traits)

    changed = [n for n, source in enumerate(sources) if traits[n : n + 1] != [source.traits]]
    for one, other in combinations(changed, 2):
        swapped = one < len(traits) and gain(one, other) + gain(other, one) > 0
        if swapped and difference(sources[other].shards, sizes[one], names[one]) is None:
            first, second = (name_of(sources[n].shards[0]) for n in (one, other))
            raise StateError(
                f"This state was saved with the sources in another order: source {one} "
                f"({first!r}) and source {other} ({second!r}) have shards of the same names, but "
                "their sizes, folders or read functions have changed places. Mix them in the order "
                f"of the saved run. {START_OVER}"
            )


def ranking(stream: ShardedStream) -> list[int]:
    """The sources, with those of the same names in an order that no mount point changes."""
    keys = [(s.summary, s.traits.portable, s.traits.words) for s in stream._sources]
    return sorted(range(len(keys)), key=keys.__getitem__)
