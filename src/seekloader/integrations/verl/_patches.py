"""Where verl is patched. Each seam is checked as its module is imported."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from seekloader.integrations._patching import wrap
from seekloader.integrations.verl import _ray, _resume, _subsets
from seekloader.integrations.verl._imports import when_imported
from seekloader.integrations.verl._loader import DataLoader
from seekloader.integrations.verl._ray import MODULE, VARIABLE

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
    _wrap(_seam(module, name), "_load_checkpoint", _resume.load_ppo_checkpoint)
    _seed_ppo_subsets(module)  # It has the function by name, if it was imported before us.


def _seed_ppo_subsets(module: ModuleType) -> None:
    if module.__name__.endswith(".utils") or hasattr(module, "create_rl_dataset"):
        _wrap(module, "create_rl_dataset", partial(_subsets.with_seed, "data_config"))


def _seed_sft_subsets(module: ModuleType) -> None:
    _wrap(_seam(module, "MultiTurnSFTDataset"), "__init__", partial(_subsets.with_seed, "config"))


def _patch_handler(module: ModuleType) -> None:
    handler = _seam(module, "CheckpointHandler")
    _wrap(handler, "_load_dataloader_state", _resume.load_sft_state)
    _wrap(handler, "load_checkpoint", _resume.load_sft_checkpoint)
    # An SFT trainer that runs as the program is never imported. It is importing this module now,
    # and has already imported torchdata's loader.
    program = sys.modules["__main__"]
    if "__main__" in _resume.sft_modules() and hasattr(program, _LOADER):
        _swap_loader(program)


def _patch_ray_environment(module: ModuleType) -> None:
    _wrap(module, "get_ppo_ray_runtime_env", _ray.runtime_env)
    if _program() == "main_ppo":
        _ray.check_unwrapped_run()


def _patch_entry_point(module: ModuleType) -> None:
    _wrap(module, "run_ppo", _ray.run_ppo)
    # It has the function by name already, if it was imported before this package.
    if hasattr(module, "get_ppo_ray_runtime_env"):
        wrap(module, "get_ppo_ray_runtime_env", _ray.runtime_env)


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
