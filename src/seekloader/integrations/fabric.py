"""Lightning Fabric, under both `lightning.fabric` and `lightning_fabric`. See docs/lightning.md.

Fabric has no hook around its data. So once a program that has imported it builds one of our
samplers, one of its methods is wrapped, and for one of our loaders `save` and `load` are too. They
pass all other objects on untouched.
"""

import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from seekloader import DataLoader, Driver
from seekloader.integrations.common import Loader, read_ours
from seekloader.integrations.lightning.adoption import (
    FABRICS,
    SEED_STRIDE,
    adopt,
    concerns_us,
    data_ranks,
    framework_seed,
    nth_seed,
    ranks_can_talk,
    replacement,
    require,
    seed_of,
    verify,
)
from seekloader.integrations.patching import Patches, missing, wrap
from seekloader.loader.driver import BatchInfo
from seekloader.objects.recognise import calls_from

__all__: list[str] = []

_FABRICS_SAMPLERS = ("DistributedSampler", "DistributedSamplerWrapper")
_COUNTING = ["_set_sampler_epoch", "_FabricDataLoader.__iter__"]
_SEAMS = ("Fabric._setup_dataloader", "Fabric.save", "Fabric.load", "wrappers._FabricDataLoader")


def created(part: Any) -> None:
    _wrap_fabric(part)
    # Fabric builds a loader again, around a sampler of its own.
    rebuilt = type(vars(part).get("sampler")).__name__ in _FABRICS_SAMPLERS
    if rebuilt and "Fabric.setup_dataloaders" in _running("fabric"):
        raise _unwrapped()


def epoch_set(sampler: Any, epoch: int) -> bool:
    """Fabric's own wrapper counts epochs from 0, also after a restore."""
    if _running("utilities.data", "wrappers")[:2] == _COUNTING:
        raise _unwrapped()
    return False


def _running(*modules: str) -> list[str]:
    """Fabric's running calls. Nothing else shows that it has got at a loader past the adapter."""
    calls = calls_from(*(f"{package}.{module}" for package in FABRICS for module in modules))
    return [call.f_code.co_qualname for call in calls]


def _unwrapped() -> RuntimeError:
    for package in FABRICS:
        if package in sys.modules:
            require(sys.modules[package], _SEAMS)
    return RuntimeError(
        "Fabric set this loader up without seekloader's adapter, and would split the data or count "
        "the epochs its own way. Import Lightning before building the loader."
    )


def _wrap_fabric(part: Any) -> None:
    for name in FABRICS:
        if (package := sys.modules.get(name)) is None or not hasattr(package, "Fabric"):
            continue
        if missing(package, _SEAMS):
            wrap(package.Fabric, "setup_dataloaders", _refuse)
            continue
        wrap(package.Fabric, "_setup_dataloader", _set_up)
        if isinstance(part, DataLoader):  # It may be saved or loaded without being set up.
            wrap(package.Fabric, "save", _save)
            wrap(package.Fabric, "load", _load)


def _refuse(stock: Callable[..., Any], fabric: Any, *loaders: Any, **kwargs: Any) -> Any:
    if any(map(concerns_us, loaders)):
        raise _unwrapped()
    return stock(fabric, *loaders, **kwargs)


def _set_up(
    stock: Callable[..., Any],
    fabric: Any,
    dataloader: Any,
    use_distributed_sampler: bool = True,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if not concerns_us(dataloader):
        return stock(fabric, dataloader, use_distributed_sampler, *args, **kwargs)
    loader, seed = replacement(dataloader, fabric.strategy), framework_seed()
    seed = None if seed is None else nth_seed(seed, _seeds_used(fabric).get(seed, 0))
    # One rank alone may set up a loader that nobody splits, to evaluate on all of its data.
    if adopt(loader, fabric.strategy, use_distributed_sampler, seed):
        verify(loader, fabric.strategy)
    _count_seed(fabric, loader)
    if isinstance(loader, DataLoader):
        Driver(loader).on_pass(_FabricPass)
    wrapped = stock(fabric, loader, False, *args, **kwargs)
    require(wrapped, ("_dataloader", "_device"))
    package = type(wrapped).__module__.removesuffix(".wrappers")
    return _wrapper(package, loader, wrapped._dataloader, wrapped._device)


def _save(
    stock: Callable[..., Any], fabric: Any, path: Any, state: Any, *args: Any, **kwargs: Any
) -> Any:
    """Only rank 0's copy is written, so it must hold what differs by rank."""
    loaders = _loaders_in(state)
    if loaders and ranks_can_talk(fabric.strategy):
        state = {**state, **{key: Driver(one).checkpoint() for key, one in loaders.items()}}
    return stock(fabric, path, state, *args, **kwargs)


def _load(
    stock: Callable[..., Any], fabric: Any, path: Any, state: Any = None, *args: Any, **kwargs: Any
) -> Any:
    """From a sharded checkpoint, Fabric would never call the loader's `load_state_dict`."""
    if not (loaders := _loaders_in(state)):
        return stock(fabric, path, state, *args, **kwargs)
    plain = {**state, **dict.fromkeys(loaders)}
    remainder = stock(fabric, path, plain, *args, **kwargs)
    for key, loader in loaders.items():
        if (saved := plain.pop(key)) is not None:
            if Driver(loader).info.on_pass is not _FabricPass:  # It has yet to be set up.
                split = (found := read_ours(saved)) is None or found.is_split
                Driver(loader).bind(topology=data_ranks(fabric.strategy), shard=split)
            loader.load_state_dict(saved)
            _count_seed(fabric, loader)
            verify(loader, fabric.strategy)
    state.update(plain)
    return remainder


def _seeds_used(fabric: Any) -> dict[int, int]:
    """For each seed that `seed_everything` was given, how many loaders have had one from it."""
    used: dict[int, int] = vars(fabric).setdefault("_seekloader_seeds", {})
    return used


def _count_seed(fabric: Any, loader: Any) -> None:
    """A restored seed shows how far the saved run had come, so later loaders get that run's."""
    if (seed := framework_seed()) is not None:
        number, rest = divmod(seed_of(loader) - seed, SEED_STRIDE)
        if not rest:
            used = _seeds_used(fabric)
            used[seed] = max(used.get(seed, 0), number + 1)


def _loaders_in(state: Any) -> dict[Any, Loader]:
    found = {}
    for key, value in state.items() if isinstance(state, dict) else ():
        if isinstance(loader := _unwrap(value), DataLoader):
            found[key] = loader
        elif _holds_loader(value):
            raise ValueError(
                f"state[{key!r}] has a seekloader.DataLoader inside it. Fabric would pickle that, "
                "and not restore its place. Give each loader a key of its own in the state."
            )
    return found


def _unwrap(value: Any) -> Any:
    return value._loader if isinstance(value, _Forwarding) else value


def _holds_loader(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_holds_loader, value.values() if isinstance(value, dict) else value))
    return isinstance(_unwrap(value), DataLoader)


class _FabricPass:
    """Follows a pass. Fabric does not say which of them train, but torch does."""

    def __init__(self, loader: Loader) -> None:
        self.steps, self._loader = 0, loader
        self._hook: Any = None
        if torch.is_grad_enabled():
            Driver(loader).bind(pad_streams=True)

    def hand_over(self, batch: Any, step: BatchInfo) -> Any:
        self.steps += 1
        if self.steps == 1:  # If the loop leaves after this batch, it must not pass for a look.
            self._hook = register_optimizer_step_post_hook(self._count_as_trained)
        elif self._hook is not None:
            self.close()
        return batch

    def close(self) -> None:
        hook, self._hook = self._hook, None
        if hook is not None:
            hook.remove()

    def _count_as_trained(self, *_: Any) -> None:
        Driver(self._loader).mark_trained()


def _refusing_to_read_ahead(loader: Loader, wrapper: Any) -> Iterator[Any]:
    """A pass over what a strategy has put around the loader."""
    taken = _FabricPass(loader)
    with Patches() as patches:
        patches.on_pass(loader, lambda _: taken)
        for trained, batch in enumerate(wrapper, 1):
            if taken.steps > trained:
                raise RuntimeError(
                    f"The strategy's {type(wrapper).__name__} takes batches from the loader before "
                    "they are trained on, so a saved place would lose them. Have "
                    "process_dataloader() return the seekloader.DataLoader as it is."
                )
            yield batch


class _Forwarding:
    """In place of Fabric's wrapper, which copies attributes once and has no methods of ours."""

    _package: str
    _loader: Any
    _dataloader: Any
    """What the strategy made of the loader. As a rule, the loader itself."""
    _device: Any

    def __getattr__(self, name: str) -> Any:
        if name == "_loader" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._loader, name, value)

    def __iter__(self) -> Iterator[Any]:
        if self._dataloader is self._loader or not isinstance(self._loader, DataLoader):
            batches: Iterator[Any] = iter(self._dataloader)
        else:
            batches = _refusing_to_read_ahead(self._loader, self._dataloader)
        if self._device is None:
            return batches
        move = import_module(f"{self._package}.utilities").move_data_to_device
        return map(partial(move, device=self._device), batches)

    def __reduce__(self) -> tuple[Any, ...]:
        return _wrapper, (self._package, self._loader, self._dataloader, self._device)


def _wrapper(package: str, loader: Any, processed: Any, device: Any) -> Any:
    wrapper: Any = object.__new__(_wrapper_class(package))
    vars(wrapper).update(_package=package, _loader=loader, _dataloader=processed, _device=device)
    return wrapper


@cache
def _wrapper_class(package: str) -> type:
    stock = import_module(f"{package}.wrappers")._FabricDataLoader
    return type("FabricDataLoader", (_Forwarding, stock), {"__module__": __name__})
