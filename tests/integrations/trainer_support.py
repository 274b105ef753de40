"""A tiny model, and Trainer runs that note what each optimizer step trained on."""

import random
from typing import NamedTuple

import torch
import transformers
from accelerate.utils import gather_object
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import TrainerCallback, TrainingArguments

from seekloader.integrations.transformers import Trainer
from tests.integrations.hf_support import LENGTHS
from tests.support.data import Rows, flat

# Older versions of Trainer load checkpoints to "cpu:0" on CPU ranks, which torch does not know.
torch.serialization.register_package(
    99, lambda storage: None, lambda storage, place: storage if place == "cpu:0" else None
)


class Examples(Rows):
    """Rows with augmentation, and with a column that the model does not take."""

    def __getitem__(self, row):
        if row >= self.size:
            raise IndexError(row)
        noise = random.random() + torch.rand(()).item()
        tokens = [0] * LENGTHS[row % len(LENGTHS)]
        return {"row": row, "noise": noise, "input_ids": tokens, "labels": row, "text": "unused"}


class ExampleStream(torch.utils.data.IterableDataset):
    """`Examples` in a new order each epoch, split over the workers but not over the ranks."""

    def __init__(self, size):
        self.examples, self.epoch = Examples(size), 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        size, worker = len(self.examples), torch.utils.data.get_worker_info()
        rows = random.Random(self.epoch).sample(range(size), size)
        rows = rows[worker.id :: worker.num_workers] if worker else rows
        return (self.examples[row] for row in rows)


def collate(examples):
    assert "text" not in examples[0]
    names = ("row", "noise", "labels")
    return {name: torch.tensor([example[name] for example in examples]) for name in names}


def tokenizer():
    words = ["<pad>", "<eos>", *map(str, range(30))]
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<pad>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token="<eos>"
    )


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(1, 4), torch.nn.Dropout(0.5))
        self.seen = []

    def forward(self, row, noise, labels, input_ids=None):
        if self.training:
            self.seen += zip(row.tolist(), noise.tolist(), strict=True)
        return {"loss": self.layers(noise[:, None].float()).square().mean(), "logits": row}


class Notes(TrainerCallback):
    def __init__(self, model):
        self.model, self.steps, self.evaluations = model, {}, []

    def on_step_end(self, args, state, control, train_dataloader, **_):
        self.steps[state.global_step] = gather_object(self.model.seen)
        self.model.seen = []

    def on_evaluate(self, args, state, control, **_):
        self.evaluations.append(state.global_step)


class Result(NamedTuple):
    steps: dict
    """Each step's (row, noise) pairs, of all ranks."""
    weights: list
    evaluations: list
    max_steps: int
    epoch: float

    def after(self, start):
        steps = {step: pairs for step, pairs in self.steps.items() if step > start}
        return self._replace(steps=steps, evaluations=[s for s in self.evaluations if s > start])

    @property
    def rows(self):
        return [row for row, _ in flat(self.steps.values())]


def training_arguments(folder, kind=TrainingArguments, batch=4, accumulation=1, **arguments):
    defaults = {
        "num_train_epochs": 3,
        "save_steps": 1,
        "learning_rate": 0.01,
        "dataloader_pin_memory": False,
        "ddp_find_unused_parameters": False,
    }
    return kind(
        folder,
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=accumulation,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        logging_strategy="no",
        **{**defaults, **arguments},
    )


def make_trainer(folder, kind=Trainer, dataset=None, callbacks=(), extra=None, **arguments):
    transformers.set_seed(0)
    model = Model()
    trainer = kind(
        model,
        training_arguments(folder, **arguments),
        train_dataset=Examples(24) if dataset is None else dataset,
        eval_dataset=Examples(5),
        data_collator=collate,
        callbacks=[Notes(model), *callbacks],
        **(extra or {}),
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def finish(trainer, checkpoint=None):
    trainer.train(checkpoint)
    trainer.accelerator.wait_for_everyone()
    notes = trainer.pop_callback(Notes)
    weights = [parameter.tolist() for parameter in trainer.model.parameters()]
    state = trainer.state
    return Result(notes.steps, weights, notes.evaluations, state.max_steps, state.epoch)


def train(folder, **arguments):
    """An unbroken run, with a checkpoint at every step."""
    return finish(make_trainer(folder, **arguments))


def resume(folder, step, **arguments):
    arguments.setdefault("save_strategy", "no")
    return finish(make_trainer(folder / "resumed", **arguments), f"{folder}/checkpoint-{step}")


def assert_resumes(folder, starts, **arguments):
    """Each resume must be the rest of the unbroken run, to the bit. Returns that run."""
    whole = train(folder, **arguments)
    for start in starts:
        assert resume(folder, start, **arguments) == whole.after(start), f"from step {start}"
    return whole
