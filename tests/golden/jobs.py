"""Two epochs under each framework that saves a loader. Each job imports its own framework."""

from functools import partial
from importlib import import_module
from pathlib import Path

import torch
import torch.distributed as dist

from seekloader import DataLoader
from tests.golden.cases import CountsReads, MarkedContinues, StatefulPart
from tests.golden.checkpoints import CUTS, Job, own_streams, table
from tests.golden.runs import marked
from tests.golden.scripts import Named
from tests.support.shards import stream_of


def build(arguments, checkpoint, **asks):
    """A resume gets the script as the release's user wrote it. A new run asks for its defaults."""
    given = arguments()
    excluded = given.pop("excluded", None)
    if arguments is own_streams:
        asks["tail"] = "pad"
    loader = DataLoader(**given if checkpoint else {"seed": 0, **asks, **given})
    if excluded and not checkpoint:
        loader.exclude(excluded)
    return loader


def loop(loader, save, checkpoint):
    steps = []
    for _ in range(loader.epoch, 2):
        for batch in loader:
            steps.append(batch.tolist())
            if checkpoint is None and len(steps) in CUTS:
                save(str(len(steps)))
    return steps


def with_dcp(arguments, key, checkpoint):
    import torch.distributed.checkpoint as dcp

    loader = build(arguments, checkpoint, shard=True)
    state = {key.format(dist.get_rank()): loader}
    if checkpoint:
        dcp.load(state, checkpoint_id=checkpoint)
    return loop(loader, lambda folder: dcp.save(state, checkpoint_id=folder), checkpoint)


def with_accelerate(arguments, checkpoint):
    from accelerate import Accelerator

    accelerator = Accelerator()
    loader = accelerator.prepare(build(arguments, checkpoint))
    if checkpoint:
        accelerator.load_state(checkpoint)
    return loop(loader, accelerator.save_state, checkpoint)


def with_fabric(arguments, checkpoint):
    from lightning.fabric import Fabric

    fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    state = {"loader": fabric.setup_dataloaders(build(arguments, checkpoint))}
    if checkpoint:
        fabric.load(checkpoint / "last.ckpt", state)
    return loop(state["loader"], lambda at: fabric.save(Path(at, "last.ckpt"), state), checkpoint)


def with_lightning(arguments, checkpoint):
    import lightning

    steps = []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

        def training_step(self, batch):
            steps.append(batch.tolist())
            return self.weight.square()

        def on_train_batch_end(self, *_):
            if checkpoint is None and self.global_step in CUTS:
                self.trainer.save_checkpoint(f"{self.global_step}/last.ckpt")

    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, **dict.fromkeys(quiet, False)
    )
    loader = build(arguments, checkpoint)
    trainer.fit(Module(), loader, ckpt_path=checkpoint and checkpoint / "last.ckpt")
    return steps


def with_trainer(arguments, checkpoint):
    import transformers

    from seekloader.integrations.transformers import Trainer

    steps, given = [], arguments()

    class Model(torch.nn.Linear):
        def forward(self, rows):
            steps.append(rows.tolist())
            return {"loss": super().forward(torch.ones(1)).sum()}

    class Excluding(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, train_dataloader, **_):
            if state.global_step == 1 and "excluded" in given:
                train_dataloader.exclude(given["excluded"])

    settings = transformers.TrainingArguments(
        ".",
        per_device_train_batch_size=2,
        max_steps=8,
        save_strategy="no" if checkpoint else "steps",
        save_steps=1,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        remove_unused_columns=False,
    )
    trainer = Trainer(
        Model(1, 1),
        settings,
        train_dataset=given["dataset"],
        data_collator=lambda rows: {"rows": torch.tensor(rows)},
        callbacks=[Excluding()],
        loader_options={"shard": given.get("shard")},
    )
    trainer.train(checkpoint and str(checkpoint))
    return steps


def with_verl_ppo(version, checkpoint, seed=3):
    from tests.integrations.verl_runs import ppo

    folder = "." if checkpoint is None and dist.get_rank() == 0 else f"other{dist.get_rank()}"
    steps = ppo(
        version, Path(folder).resolve(), until=8, resume=checkpoint, rows=9, batch=2, seed=seed
    )
    return steps.samples


def with_verl_sft(checkpoint):
    from tests.integrations.verl_runs import sft_here

    folder = Path("resumed" if checkpoint else ".").resolve()
    return sft_here(folder, resume=checkpoint, rows=17, batch=4, total_epochs=2)


def stateful_dataset():
    return table() | {"dataset": CountsReads(15)}


def edited_table():
    """Its states are of format 2, and have a fingerprint of the rows."""
    return table() | {"dataset": Named(18), "excluded": [2, 3, 11]}


def equal_streams():
    return own_streams() | {"dataset": MarkedContinues(8, 50 * dist.get_rank())}


def sharded():
    """The release had two lanes by default, and a new run is compared with its."""
    return {"dataset": stream_of([4] * 4, lanes=2, window=4, transform=marked), "batch_size": 2}


def own_sampler():
    sampler = StatefulPart(8)
    sampler.passes = dist.get_rank()
    return {"dataset": range(16), "batch_size": 2, "sampler": sampler, "shard": False}


def jobs_of(train, *inputs, **where):
    return {
        arguments.__name__: Job(
            partial(train, arguments),
            starts_alike=arguments not in (own_streams, equal_streams),
            **where,
        )
        for arguments in inputs
    }


VERL = {"folder": "global_step_{}", "files": ("data*.pt",)}
LATER = (edited_table, equal_streams, sharded)
JOBS = {
    "dcp": {
        "table": Job(partial(with_dcp, table, "loader")),
        "own_streams": Job(partial(with_dcp, own_streams, "loader{}"), starts_alike=False),
        "edited_table": Job(partial(with_dcp, edited_table, "loader")),
        "equal_streams": Job(partial(with_dcp, equal_streams, "loader{}"), starts_alike=False),
        "sharded": Job(partial(with_dcp, sharded, "loader")),
        "sharded, a key for each": Job(partial(with_dcp, sharded, "loader{}")),
    },
    "accelerate": jobs_of(
        with_accelerate, table, own_streams, own_sampler, *LATER, files=("dl_*",)
    ),
    "fabric": jobs_of(with_fabric, table, own_streams, *LATER),
    "lightning": jobs_of(with_lightning, table, own_streams, stateful_dataset, *LATER),
    "trainer": jobs_of(
        with_trainer,
        table,
        own_streams,
        *LATER,
        folder="checkpoint-{}",
        files=("*.json", "model.*"),
    ),
    "verl": {
        "ppo": Job(partial(with_verl_ppo, "v1"), **VERL),
        "ppo, older trainer": Job(partial(with_verl_ppo, "v0"), **VERL),
        "sft": Job(with_verl_sft, **VERL),
        "ppo, second release": Job(partial(with_verl_ppo, "v1"), **VERL),
        "ppo, no seed": Job(partial(with_verl_ppo, "v1", seed=None), **VERL),
        "sft, second release": Job(with_verl_sft, **VERL),
    },
}


def import_framework(name):
    """Import before the ranks are forked, so that it is paid for once."""
    if name == "verl":
        import_module("tests.integrations.verl_runs").import_verl(patched=True)
    else:
        longer = {"dcp": "torch.distributed.checkpoint", "trainer": "transformers.trainer"}
        import_module({**longer, "fabric": "lightning"}.get(name, name))
