"""sentence-transformers' trainer builds its own loader, around its own batch samplers."""

import warnings

import datasets
import pytest
import transformers
from accelerate.utils import gather_object
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from sentence_transformers.sentence_transformer.modules import StaticEmbedding

from seekloader import DataWarning
from seekloader.integrations.transformers import TrainerMixin
from tests.integrations.hf_support import launch
from tests.integrations.trainer_support import tokenizer, training_arguments
from tests.support.data import flat


def pairs(rows):
    texts = {"anchor": [str(row) for row in rows], "positive": [f"{row} 29" for row in rows]}
    return datasets.Dataset.from_dict({**texts, "label": [row % 4 for row in rows]})


def run(folder, dataset, start=None, **arguments):
    """The batches of all ranks at each step of two epochs, and the weights."""
    steps = []

    class Mixed(TrainerMixin, SentenceTransformerTrainer):
        def training_step(self, model, inputs, *args):
            steps.append(gather_object([(inputs["anchor_input_ids"] - 2).tolist()]))
            return super().training_step(model, inputs, *args)

    transformers.set_seed(0)
    embedding = StaticEmbedding(tokenizer().backend_tokenizer, embedding_dim=4)
    model = SentenceTransformer(modules=[embedding], device="cpu")
    model.model_card_data.local_files_only = True
    arguments |= {"num_train_epochs": 2, "save_steps": 99 if start else 4}
    settings = training_arguments(folder, SentenceTransformerTrainingArguments, **arguments)
    trainer = Mixed(model, settings, dataset, loss=MultipleNegativesRankingLoss(model))
    trainer.remove_callback(transformers.PrinterCallback)
    with warnings.catch_warnings(action="error", category=DataWarning):
        trainer.train(start and f"{folder}/checkpoint-{start}")
    trainer.accelerator.wait_for_everyone()
    return steps, embedding.embedding.weight.tolist()


@pytest.mark.parametrize(
    "arguments",
    [
        {"batch_sampler": "batch_sampler"},
        {"batch_sampler": "no_duplicates"},
        {"batch_sampler": "group_by_label"},
        {"multi_dataset_batch_sampler": "proportional"},
        {"multi_dataset_batch_sampler": "round_robin"},
    ],
    ids=lambda arguments: next(iter(arguments.values())),
)
def test_it_trains_and_resumes_with_each_batch_sampler(arguments, tmp_path):
    dataset = pairs(range(24))
    if "multi_dataset_batch_sampler" in arguments:
        dataset = datasets.DatasetDict(first=pairs(range(12)), second=pairs(range(12, 24)))

    def on_two_ranks():
        steps, weights = run(tmp_path, dataset, **arguments)
        assert run(tmp_path, dataset, 4, **arguments) == (steps[4:], weights)
        return flat(steps)

    batches = launch(2, on_two_ranks)[0]
    assert sorted(flat(batches[:6])) == sorted(flat(batches[6:])) == list(range(24))
    assert batches[:6] != batches[6:]
    rest, _ = launch(1, lambda: run(tmp_path, dataset, 4, dataloader_drop_last=True, **arguments))[
        0
    ]
    assert flat(rest) == batches[8:]
