"""Lightning Fabric, under both `lightning.fabric` and `lightning_fabric`. See docs/fabric.md.

Fabric has no hook around its data. So once a program that has imported it builds one of our loaders
or samplers, three of its methods are wrapped. They pass all other objects on untouched.
"""

import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib import import_module
from typing import Any

from seekloader.integrations._base import StepLog, exchange
from seekloader.integrations._patching import missing, wrap
from seekloader.integrations.lightning import _seams
from seekloader.integrations.lightning._adoption import (
    adopt,
    concerns_us,
    ranks_can_talk,
    samplers_of,
    warn_if_split_unasked,
)
from seekloader.integrations.lightning._seams import FABRICS
from seekloader.loading import control
from seekloader.loading.loader import DataLoader
from seekloader.recognise import calls_from

__all__: list[str] = []

_FABRICS_SAMPLERS = ("DistributedSampler", "DistributedSamplerWrapper")
_COUNTING = ["_set_sampler_epoch", "_FabricDataLoader.__iter__"]
_SEAMS = ("Fabric._setup_dataloader", "Fabric.save", "Fabric.load", "wrappers._FabricDataLoader")


def loader_built(loader: DataLoader[Any]) -> None:
    _wrap_fabric()
    rebuilt = type(loader.sampler).__name__ in _FABRICS_SAMPLERS  # around a sampler of Fabric's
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
            _seams.require(sys.modules[package], _SEAMS)
    return RuntimeError(
        "Fabric set this loader up without seekloader's adapter, and would split the data or count "
        "the epochs its own way. Import Lightning before building the loader."
    )


def _wrap_fabric(*_: Any) -> None:
    for name in FABRICS:
        if (package := sys.modules.get(name)) is None or not hasattr(package, "Fabric"):
            continue
        wrappers: dict[str, Callable[..., Any]] = {"setup_dataloaders": _refuse}
        if not missing(package, _SEAMS):
            wrappers = {"_setup_dataloader": _set_up, "save": _save, "load": _load}
        for method, wrapper in wrappers.items():
            wrap(package.Fabric, method, wrapper)


sampler_built = unpickled = _wrap_fabric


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
    loader = adopt(dataloader, fabric.strategy, collective=False)
    if not use_distributed_sampler:
        warn_if_split_unasked(dataloader)
    # One rank alone may set up a loader that nobody splits, to evaluate on all of its data.
    if use_distributed_sampler or _is_split(loader):
        _verify(fabric, adopt(loader, fabric.strategy))
    wrapped = stock(fabric, loader, False, *args, **kwargs)
    _seams.require(wrapped, ("_dataloader", "_device"))
    package = type(wrapped).__module__.removesuffix(".wrappers")
    return _wrapper(package, loader, wrapped._dataloader, wrapped._device)


def _save(
    stock: Callable[..., Any], fabric: Any, path: Any, state: Any, *args: Any, **kwargs: Any
) -> Any:
    """Only rank 0's copy is written, so it must hold what differs by rank."""
    loaders = _loaders_in(state)
    if loaders and ranks_can_talk(fabric.strategy):
        for loader in loaders.values():
            if len(set(exchange(loader.seed))) > 1:
                raise RuntimeError(
                    "The ranks' loaders have different seeds, and a checkpoint keeps only rank "
                    "0's. Give the loader the same seed= on every rank."
                )
        state = {**state, **{key: loader.gather_state() for key, loader in loaders.items()}}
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
            adopt(loader, fabric.strategy).load_state_dict(saved)
            _verify(fabric, loader)
    state.update(plain)
    return remainder


def _is_split(loader: Any) -> bool:
    if isinstance(loader, DataLoader):
        return loader.shard is not False and loader.topology.world_size > 1
    return any(sampler.num_replicas > 1 for sampler in samplers_of(loader))


def _verify(fabric: Any, loader: Any) -> None:
    # With shard=False, ranks may have data of their own.
    ours = isinstance(loader, DataLoader) and loader.shard is not False
    if ours and ranks_can_talk(fabric.strategy):
        control.verify(loader)


def _loaders_in(state: Any) -> dict[Any, DataLoader[Any]]:
    items = state.items() if isinstance(state, dict) else ()
    found = {key: each._loader if isinstance(each, _Forwarding) else each for key, each in items}
    return {key: each for key, each in found.items() if isinstance(each, DataLoader)}


def _watch_for_reading_ahead(loader: DataLoader[Any], wrapper: Any) -> Iterator[Any]:
    """A pass over what a strategy has put around the loader."""
    taken = StepLog()
    control.watch(loader, taken)
    try:
        for trained, batch in enumerate(wrapper, 1):
            if taken.steps > trained:
                control.tell(
                    loader,
                    "read ahead",
                    f"The strategy's {type(wrapper).__name__} takes batches from the loader before "
                    "they are trained on, so a place saved in mid-epoch would lose them. Save at "
                    "the ends of epochs, or have process_dataloader() return the loader as it is.",
                )
            yield batch
    finally:
        control.watch(loader, None)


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
            batches = _watch_for_reading_ahead(self._loader, self._dataloader)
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
