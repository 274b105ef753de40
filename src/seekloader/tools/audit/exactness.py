"""What a loader's state leaves out, as far as its parts show. Nothing here reads data."""

import random
import re
from typing import Any

import numpy as np
import torch
from torch.utils import data

from seekloader.loader.control import noise_generators
from seekloader.objects.generators import find_generators, get_state, set_state
from seekloader.objects.plain import has_state
from seekloader.sharded.stream import ShardedStream
from seekloader.tools.audit.tags import digest, real_collate, real_dataset
from seekloader.tools.audit.wrappers import Anatomy, is_ours, is_torchdata

_TABLES = (range, list, tuple, dict, np.ndarray, torch.Tensor, data.TensorDataset)
_SHOWN = 3


def owned_generators(dataset: Any, collate: Any) -> dict[str, Any]:
    """The generators that reading and collating can draw from, but the global ones, by name.

    Those that are variables of their modules are among them, whether their code uses them or not.
    """
    owners = {"dataset": dataset, "collate_fn": collate}
    return {
        path[1:].replace(":", "") if path.startswith("@") else f"{label}{path}": generator
        for label, owner in owners.items()
        for path, generator in find_generators(owner, _is_loader).items()
    }


def unseeded_generators(anatomy: Anatomy) -> dict[str, Any]:
    """Those that the dataset and `collate_fn` hold themselves, and the loader does not seed."""
    dataset, collate = real_dataset(anatomy.dataset), real_collate(anatomy.base.collate_fn)
    seeds = is_ours(anatomy) and anatomy.base.rng is not None
    seeded = set(map(id, noise_generators(dataset, collate).values())) if seeds else set()
    return {
        name: generator
        for name, generator in owned_generators(dataset, collate).items()
        if _is_held(name) and id(generator) not in seeded
    }


def _is_held(name: str) -> bool:
    return re.match(r"(dataset|collate_fn)\b", name) is not None


def advance(generator: Any) -> None:
    """Move a generator on by one draw."""
    if isinstance(generator, torch.Generator):
        torch.rand((), generator=generator, device=generator.device)
    elif isinstance(generator, np.random.BitGenerator):
        generator.random_raw()
    elif isinstance(generator, random.Random | np.random.RandomState | np.random.Generator):
        generator.random()


def listed(names: list[str]) -> str:
    more = f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else ""
    return ", ".join(names[:_SHOWN]) + more


def seeding_fix(ours: bool, stream: bool) -> str:
    """How to make a generator that nothing seeds differ by batch, and resume."""
    if ours:
        return (
            "Pass a seed_fn(dataset, seed) that seeds it, or draw from the global generators of "
            "random, NumPy or torch."
        )
    return (
        "Seed it from get_worker_info().seed in a worker_init_fn, or use seekloader.DataLoader, "
        + ("with a seed_fn(dataset, seed) that seeds it." if stream else "which seeds it.")
    )


def noise_problems(anatomy: Anatomy, resume: str) -> list[str]:
    """The random draws that a resume would not make again, or that workers would share."""
    base, ours = anatomy.base, is_ours(anatomy)
    if ours and base.rng is None and not _only_looks_up(anatomy.dataset, base.collate_fn):
        return [
            "noise not seeded: with rng=None, whatever the dataset or collate_fn draws is drawn "
            "anew after a resume. Leave rng out."
        ]
    owned = {} if ours and base.seed_fn is not None else unseeded_generators(anatomy)
    unsaved = [] if resume == "none" else _unsaved(anatomy, owned)
    # A stream's workers may share a generator on purpose, to deal out one shuffled order.
    copied = [
        name
        for name in (owned if base.num_workers and base.worker_init_fn is None else ())
        if not (anatomy.is_stream and name.startswith("dataset"))
        and (name in unsaved or base.num_workers > 1 or resume == "none")
        and (base.num_workers > 1 or not base.persistent_workers)
    ]
    if not (names := unsaved or copied):
        return []
    harms = ["a resume gives other noise, since no state holds it"] * bool(unsaved)
    harms += ["workers repeat each other's noise, since each starts with a copy"] * bool(copied)
    return [
        f"own generator: {listed(names)}. If reading draws from it, {', and '.join(harms)}. "
        + seeding_fix(ours, anatomy.is_stream)
    ]


def resume_limit(anatomy: Anatomy, resume: str) -> str | None:
    """What the guarantee that `resume` names leaves out."""
    if not is_ours(anatomy):
        if resume == "none":
            return "It cannot keep its place. seekloader.DataLoader does."
        if _only_looks_up(anatomy.dataset, anatomy.base.collate_fn):
            return None
        return "Its state is not known to hold the global generators, so noise may not resume."
    if resume == "none":
        return "With in_order=False it cannot keep its place. Leave in_order out."
    if resume.startswith("stream") and anatomy.base.seed_fn is None:
        owned = unseeded_generators(anatomy).items()
        if names := [name for name, one in owned if not _is_in_state(anatomy.dataset, one)]:
            return (
                f"It resumes only if every run seeds {listed(names)} alike, or never draws from "
                "it. check_loader can test that."
            )
    return None


def _unsaved(anatomy: Anatomy, owned: dict[str, Any]) -> list[str]:
    dataset, ours = anatomy.dataset, is_ours(anatomy)
    names = list(owned)
    if isinstance(dataset, ShardedStream):
        return names
    if ours and anatomy.is_stream:
        return []  # Where its state does not lead to the next batch, the stream is read again.
    if ours or is_torchdata(anatomy):
        return [name for name in names if not _is_in_state(dataset, owned[name])]
    return names


def _is_in_state(dataset: Any, generator: Any) -> bool:
    """Whether the dataset's state changes with the generator, which is put back as it was."""
    if not has_state(dataset):
        return False
    saved = get_state(generator)
    try:
        before = digest(dataset.state_dict())
        advance(generator)
        return digest(dataset.state_dict()) != before
    except Exception:  # It may need a running pass. Then it has the benefit of the doubt.
        return True
    finally:
        set_state(generator, saved)


def _is_loader(part: Any) -> bool:
    """A bound method may lead back to the loader, whose samplers' generators make no noise."""
    return issubclass(type(part), data.DataLoader | data.Sampler)


def _only_looks_up(dataset: Any, collate: Any) -> bool:
    """Whether no code of the user's runs for a batch."""
    while type(dataset) is data.Subset:
        dataset = dataset.dataset
    return type(dataset) in _TABLES and collate in (data.default_collate, data.default_convert)
