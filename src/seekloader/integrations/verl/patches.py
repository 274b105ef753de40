"""Where verl is patched. Each seam is checked as its module is imported."""

import copy
import inspect
import sys
from collections.abc import Callable, Mapping
from functools import partial
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from seekloader.integrations.patching import wrap
from seekloader.integrations.verl import ray, resume
from seekloader.integrations.verl.ray import MODULE, VARIABLE
from seekloader.integrations.verl.resume import DataLoader

_LOADER = "StatefulDataLoader"


def install() -> None:
    when_imported(
        {
            "verl.trainer.ppo.v1.trainer_base": partial(_patch_ppo, "PPOTrainer"),
            "verl.trainer.ppo.ray_trainer": partial(_patch_ppo, "RayPPOTrainer"),
            "verl.trainer.ppo.utils": _seed_ppo_subsets,
            "verl.trainer.main_ppo_v0": _seed_ppo_subsets,
            "verl.utils.dataset.multiturn_sft_dataset": _seed_sft_subsets,
            "verl.trainer.sft_trainer": _swap_loader,
            "verl.trainer.sft_trainer_ray": _swap_loader,
            "verl.utils.checkpoint.checkpoint_handler": _patch_handler,
            "verl.trainer.constants_ppo": _patch_ray_environment,
            "verl.trainer.main_ppo": _patch_entry_point,
        }
    )


def _patch_ppo(name: str, module: ModuleType) -> None:
    _swap_loader(module)
    _wrap(_seam(module, name), "_load_checkpoint", resume.load_ppo_checkpoint)
    _seed_ppo_subsets(module)  # It has the function by name, if it was imported before us.


def _seed_ppo_subsets(module: ModuleType) -> None:
    if module.__name__.endswith(".utils") or hasattr(module, "create_rl_dataset"):
        _wrap(module, "create_rl_dataset", partial(_with_seed, "data_config"))


def _seed_sft_subsets(module: ModuleType) -> None:
    _wrap(_seam(module, "MultiTurnSFTDataset"), "__init__", partial(_with_seed, "config"))


def _patch_handler(module: ModuleType) -> None:
    handler = _seam(module, "CheckpointHandler")
    _wrap(handler, "_load_dataloader_state", resume.load_sft_state)
    _wrap(handler, "load_checkpoint", resume.load_sft_checkpoint)
    # An SFT trainer that runs as the program is never imported. It is importing this module now,
    # and has already imported torchdata's loader.
    program = sys.modules["__main__"]
    if "__main__" in resume.sft_modules() and hasattr(program, _LOADER):
        _swap_loader(program)


def _patch_ray_environment(module: ModuleType) -> None:
    _wrap(module, "get_ppo_ray_runtime_env", ray.runtime_env)
    if _program() == "main_ppo":
        ray.check_unwrapped_run()


def _patch_entry_point(module: ModuleType) -> None:
    _wrap(module, "run_ppo", ray.run_ppo)
    # It has the function by name already, if it was imported before this package.
    if hasattr(module, "get_ppo_ray_runtime_env"):
        wrap(module, "get_ppo_ray_runtime_env", ray.runtime_env)


def _program() -> str:
    return Path(getattr(sys.modules["__main__"], "__file__", None) or "").stem


def _swap_loader(module: ModuleType) -> None:
    _seam(module, _LOADER)
    setattr(module, _LOADER, DataLoader)


def _wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    _seam(owner, name)
    wrap(owner, name, around)


def _seam(owner: Any, name: str) -> Any:
    if not hasattr(owner, name):
        version = getattr(sys.modules.get("verl"), "__version__", "of this version")
        raise RuntimeError(
            f"{MODULE} needs {owner.__name__}.{name}, which verl {version} does not have. Use "
            f"verl 0.9.1, upgrade seekloader, or take {MODULE} out of {VARIABLE}."
        )
    return getattr(owner, name)


# `data.train_max_samples` and `val_max_samples`, which verl draws anew at each start.


def _with_seed(argument: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Around a maker of datasets, whose `argument` is the `data` part of verl's config.

    With no `data.seed`, the subset gets the seed that verl's shuffle then has: a new generator's.
    """
    from omegaconf import DictConfig, open_dict

    call = inspect.signature(original).bind(*args, **kwargs)
    config, most = call.arguments.get(argument), call.arguments.get("max_samples") or 0
    if most > 0 and isinstance(config, DictConfig) and config.get("seed") is None:
        config = call.arguments[argument] = copy.deepcopy(config)
        with open_dict(config):
            config.seed = torch.Generator().initial_seed()
    return original(*call.args, **call.kwargs)


# Run a function once a module has been imported, without importing it.
#
# verl loads its external modules halfway through its own import. Its trainers cannot be imported
# from there, and most processes of a job never need them.


Patch = Callable[[ModuleType], None]


def when_imported(patches: Mapping[str, Patch]) -> None:
    """Apply each patch to the module of its name: now if that is loaded, or else when it is."""
    sys.meta_path.insert(0, _Finder(patches))
    for name, patch in patches.items():
        if name in sys.modules:
            patch(sys.modules[name])


class _Finder(MetaPathFinder):
    def __init__(self, patches: Mapping[str, Patch]) -> None:
        self._patches = patches
        self._finding: set[str] = set()

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if name not in self._patches or name in self._finding:
            return None
        self._finding.add(name)  # The search below asks this finder too.
        try:
            spec = find_spec(name)
        finally:
            self._finding.discard(name)
        if spec is not None and spec.loader is not None:
            wrap(spec.loader, "exec_module", self._execute)
        return spec

    def _execute(self, execute: Patch, module: ModuleType) -> None:
        execute(module)
        if module.__name__ in self._patches:  # One loader may serve many modules.
            self._patches[module.__name__](module)
