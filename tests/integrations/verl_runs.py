"""verl's own trainers on CPU, with stand-ins for the models, engines and Ray worker groups.

Importing verl, and our patches, change a process for good. Call all of this in a forked one.
"""

import contextlib
import functools
import importlib
import io
import multiprocessing
import os
import traceback
import warnings
from importlib.metadata import requires, version
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from packaging.requirements import Requirement

from tests.support.data import interleave
from tests.support.ranks import run_ranks

VARIABLE, MODULE = "VERL_USE_EXTERNAL_MODULES", "seekloader.integrations.verl"
TRAINERS = ("sft_trainer", "sft_trainer_ray", "ppo.ray_trainer", "ppo.v1.trainer_base")


def prepare_imports():
    """Import what verl rests on, so that forks need not, but nothing of verl itself."""
    os.environ["HF_HUB_OFFLINE"] = "1"
    for name in ("datasets", "fastapi", "hydra", "peft", "ray", "tensordict"):
        importlib.import_module(name)
    allowed = next(r for r in map(Requirement, requires("verl")) if r.name == "transformers")
    assert version("transformers") in allowed.specifier, f"verl needs {allowed}: `make test-verl`"


def import_verl(patched):
    prepare_imports()
    os.environ[VARIABLE] = MODULE if patched else ""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about engines that are not installed
        for name in TRAINERS:
            importlib.import_module(f"verl.trainer.{name}")


@contextlib.contextmanager
def processes():
    """Three processes, each as a function that calls functions in it.

    They have imported no verl, stock verl and patched verl, and share the imports beneath it.
    """
    context = multiprocessing.get_context("fork")
    ends, (bare, stock, ours) = zip(*(context.Pipe() for _ in range(3)), strict=True)

    def with_verl(pipe, patched):
        import_verl(patched)
        _serve(pipe)

    def root():
        prepare_imports()
        cases = ((stock, False), (ours, True))
        children = [context.Process(target=with_verl, args=case) for case in cases]
        for child, pipe in zip(children, (stock, ours), strict=True):
            child.start()
            pipe.close()
        _serve(bare)
        for child in children:
            child.kill()
            child.join()

    process = context.Process(target=root)
    process.start()
    for pipe in (bare, stock, ours):
        pipe.close()
    try:
        yield [functools.partial(_call, end) for end in ends]
    finally:
        ends[0].send(None)
        process.join()


def _serve(pipe):
    for function, positional, named in iter(pipe.recv, None):
        try:
            pipe.send((function(*positional, **named), None))
        except Exception:
            pipe.send((None, traceback.format_exc()))


def _call(pipe, function, *positional, **named):
    pipe.send((function, positional, named))
    result, error = pipe.recv()
    if error:
        raise ChildProcessError(error)
    return result


class Prompts(torch.utils.data.Dataset):
    """Serves as `data.custom_cls`. The "file name" is the number of rows."""

    def __init__(self, data_files=None, parquet_files=None, config=None, max_samples=-1, **_):
        self.rows = list(range(int(data_files or parquet_files)))
        if max_samples > 0:  # as in verl's own datasets
            draw = np.random.default_rng(config.get("seed"))
            self.rows = draw.choice(len(self.rows), max_samples, replace=False).tolist()

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row, noise = self.rows[index], torch.randint(2**30, ()).item()
        return {"input_ids": torch.tensor([row, noise]), "raw_prompt": str(row)}


_CONFIGS = {}


def _config(name, folder, rows, settings):
    import hydra
    from omegaconf import OmegaConf

    if name not in _CONFIGS:
        with hydra.initialize_config_module("verl.trainer.config", version_base=None):
            _CONFIGS[name] = OmegaConf.to_container(hydra.compose(name))
    config = OmegaConf.create(_CONFIGS[name])
    for key, value in {
        "data.custom_cls": {"path": f"pkg://{__name__}", "name": "Prompts"},
        "data.train_files": rows,
        "data.val_files": 16,
        "trainer.default_local_dir": str(folder),
        **settings,
    }.items():
        OmegaConf.update(config, key, value)
    return config


def ppo(version, folder, *, until, resume=None, rows=100, batch=8, workers=0, ends=(), **data):
    """Run a PPO trainer's data side to step `until`, saving each step.

    `fit` needs Ray, so its loop over the data is written out here. `ends` holds the settings
    `total_epochs` and `total_training_steps`.
    """
    settings = {
        "data.train_batch_size": batch,
        "data.dataloader_num_workers": workers,
        "trainer.resume_mode": "disable" if resume is None else "auto",
        **{f"data.{key}": value for key, value in data.items()},
        **{f"trainer.{key}": value for key, value in dict(ends).items()},
    }
    if resume not in (None, "auto"):
        settings |= {"trainer.resume_mode": "resume_path", "trainer.resume_from_path": str(resume)}
    config = _config("ppo_trainer", folder, rows, settings)
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer = (_ppo_v1 if version == "v1" else _ppo_v0)(config)
        trainer.actor_rollout_wg = trainer.critic_wg = mock.Mock()
        trainer.global_steps = 0
        trainer._load_checkpoint()
        batches = (_batches_v1 if version == "v1" else _batches_v0)(trainer)
        steps = []
        until = min(until, trainer.total_training_steps)
        while trainer.global_steps < until and (found := next(batches, None)) is not None:
            steps.append(found["input_ids"].tolist())
            trainer.global_steps += 1
            trainer._save_checkpoint()
        validation = [batch["input_ids"][:, 0].tolist() for batch in trainer.val_dataloader]
    loader = trainer.train_dataloader
    return SimpleNamespace(
        rows=[[row for row, _ in step] for step in steps],
        samples=steps,
        validation=validation,
        loader=type(loader).__module__,
        sampler=type(loader.sampler).__module__,
        warnings=" ".join(str(warning.message) for warning in caught),
    )


def _ppo_v1(config):
    from verl.trainer.ppo.v1 import PPOTrainerSync

    trainer = PPOTrainerSync(config)
    trainer.tokenizer = trainer.processor = None
    trainer._init_dataloader()
    return trainer


def _batches_v1(trainer):
    while trainer.global_steps // trainer.steps_per_epoch < trainer.config.trainer.total_epochs:
        yield trainer._next_train_batch()


def _ppo_v0(config):
    from verl.trainer.ppo.ray_trainer import RayPPOTrainer, Role

    return RayPPOTrainer(config, None, {Role.ActorRollout: None}, None)


def _batches_v0(trainer):
    first = trainer.global_steps // len(trainer.train_dataloader)
    for _ in range(first, trainer.config.trainer.total_epochs):
        yield from trainer.train_dataloader


class _Worker:
    """Stands in for the training worker and its engine. It notes what it is given."""

    def __init__(self, model_parallel=1):
        self.steps, self._shards = [], model_parallel
        if model_parallel > 1:
            world = range(dist.get_world_size())
            groups = [list(world[shard::model_parallel]) for shard in range(model_parallel)]
            self._group, _ = dist.new_subgroups_by_enumeration(groups)

    def __getattr__(self, name):
        return lambda *args, **kwargs: None

    def get_data_parallel_rank(self):
        return dist.get_rank() // self._shards

    def get_data_parallel_size(self):
        return dist.get_world_size() // self._shards

    def get_data_parallel_group(self):
        return self._group if self._shards > 1 else dist.group.WORLD

    def is_mp_src_rank_with_outputs(self):
        return dist.get_rank() % self._shards == 0

    def train_batch(self, data):
        self.steps.append([sample[0].item() for sample in data["input_ids"].unbind()])
        return self.infer_batch(data)

    def infer_batch(self, data):
        from verl.utils.tensordict_utils import get_tensordict

        metrics = dict.fromkeys(("loss", "grad_norm", "lr", "mfu"), 0.0)
        output = get_tensordict({}, {"metrics": metrics})
        return output if dist.is_initialized() else SimpleNamespace(get=lambda: output)


def sft_here(folder, *, resume=None, rows=100, batch=8, workers=0, model_parallel=1, **trainer):
    """Run the SFT trainer's `__init__` and `fit` on this rank, or the Ray one with no group."""
    name = "sft_trainer" if dist.is_initialized() else "sft_trainer_ray"
    module, worker = importlib.import_module(f"verl.trainer.{name}"), _Worker(model_parallel)
    module.log_gpu_memory_usage = lambda *args, **kwargs: None  # It needs a GPU.

    class Trainer(module.SFTTrainer):
        def _build_config(self):
            tokenizer = SimpleNamespace(pad_token_id=0)
            self.model_config = SimpleNamespace(tokenizer=tokenizer, processor=None)
            self.optimizer_config = SimpleNamespace()
            self.start_profile_step = self.end_profile_step = -1

        def _build_engine(self):
            self.engine = self.training_client = worker

    trainer = {
        "device": "cpu",
        "logger": [],
        "total_epochs": 3,
        "save_freq": 1,
        "balance_batch": False,
        "resume_mode": "resume_path" if resume else "disable",
        "resume_from_path": resume and str(resume),
        **trainer,
    }
    settings = {f"trainer.{key}": value for key, value in trainer.items()}
    settings |= {"data.train_batch_size": batch, "data.num_workers": workers}
    if name == "sft_trainer_ray":
        settings["data.val_files"] = None  # Each of its loaders starts eight workers.
    quiet = io.StringIO()
    with contextlib.redirect_stdout(quiet), contextlib.redirect_stderr(quiet):
        Trainer(_config("sft_trainer_engine", folder, rows, settings)).fit()
    return worker.steps


def sft(world_size, folder, *runs):
    """Make each run on the same real ranks. Returns, for each, the global batch of every step."""

    def on_rank(rank):
        return [sft_here(folder / str(number), **run) for number, run in enumerate(runs)]

    found = []
    for run, ranks in zip(runs, zip(*run_ranks(world_size, on_rank), strict=True), strict=True):
        shards = run.get("model_parallel", 1)
        assert all(steps == ranks[rank - rank % shards] for rank, steps in enumerate(ranks))
        found.append([interleave(parts) for parts in zip(*ranks[::shards], strict=True)])
    return found
