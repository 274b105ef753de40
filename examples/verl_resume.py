"""Resume the data of verl's PPO trainer on another number of workers.

    python examples/verl_resume.py

This runs verl's own dataset, loader-building and checkpoint code on CPU. It starts no Ray and has
no model. In a real run, setting the variable below is all there is to do.
"""

import os
import tempfile
from pathlib import Path
from unittest.mock import Mock

os.environ["VERL_USE_EXTERNAL_MODULES"] = "seekloader.integrations.verl"
os.environ["HF_HUB_OFFLINE"] = "1"

import datasets
import hydra
from verl.trainer.ppo.v1 import PPOTrainerSync

STEPS = 10


def train(prompts: Path, checkpoints: Path, *overrides: str) -> dict[int, list[int]]:
    """Go through the trainer's steps without rollouts, and return each step's prompt numbers."""
    with hydra.initialize_config_module("verl.trainer.config", version_base=None):
        config = hydra.compose(
            "ppo_trainer",
            [
                f"data.train_files={prompts}",
                f"data.val_files={prompts}",
                "data.train_batch_size=4",
                "data.filter_overlong_prompts=False",
                f"trainer.default_local_dir={checkpoints}",
                *overrides,
            ],
        )
    trainer = PPOTrainerSync(config)
    trainer.tokenizer = trainer.processor = None
    trainer.actor_rollout_wg = trainer.critic_wg = Mock()
    trainer._init_dataloader()
    trainer._load_checkpoint()
    seen = {}
    while trainer.global_steps < STEPS:
        trainer.global_steps += 1
        seen[trainer.global_steps] = list(trainer._next_train_batch()["index"])
        trainer._save_checkpoint()
    return seen


def main(folder: Path) -> None:
    datasets.config.HF_DATASETS_CACHE = folder / "cache"
    prompts = folder / "prompts.parquet"
    rows = [
        {"prompt": [{"role": "user", "content": f"What is {n} + {n}?"}], "extra_info": {"index": n}}
        for n in range(24)
    ]
    datasets.Dataset.from_list(rows).to_parquet(prompts)

    unbroken = train(prompts, folder / "run", "data.dataloader_num_workers=2")
    for step, where in ((4, "in mid-epoch"), (6, "at an epoch's end")):
        resumed = train(
            prompts,
            folder / "resumed",
            "data.dataloader_num_workers=0",
            "trainer.resume_mode=resume_path",
            f"trainer.resume_from_path={folder}/run/global_step_{step}",
        )
        assert resumed == {later: unbroken[later] for later in range(step + 1, STEPS + 1)}
        print(f"Resumed {where}, 2 workers to 0: the same prompts as the unbroken run, {resumed}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
