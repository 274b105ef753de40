"""A causal model's loss on packs is its loss on the documents one by one."""

import datasets
import lightning
import pytest
import torch
from accelerate import Accelerator
from torch.utils import data

from seekloader import DataLoader, PackedDataset, ShardedStream, collate_packs, pack
from tests.integrations.hf_support import Scenarios
from tests.integrations.packs_support import (
    EOS,
    LENGTH,
    alone,
    documents,
    flash_on_the_cpu,
    make_model,
    singly,
    summed_loss,
)

ATTENTIONS = ("sdpa", "eager", "flash_attention_2")


@pytest.fixture(params=[(name, how) for name in ("llama", "gpt2") for how in ATTENTIONS], ids=str)
def model(request):
    with flash_on_the_cpu():
        yield make_model(*request.param)


def assert_as_singly(model, batches, wanted=None):
    assert model.config.use_cache
    assert summed_loss(model, batches) == pytest.approx(
        summed_loss(model, wanted or singly()), 1e-5
    )


def whole_packs(shard=None):
    return pack(documents(), LENGTH, eos=EOS, whole=True)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_whole_documents(model, size):
    table = datasets.Dataset.from_list(list(documents()))
    loader = DataLoader(PackedDataset(table, LENGTH, eos=EOS), size)
    assert_as_singly(model, [{k: v.to("cpu", copy=True) for k, v in b.items()} for b in loader])

    leaking = [{"input_ids": b["input_ids"], "labels": b["labels"]} for b in loader]
    assert abs(summed_loss(model, leaking) - summed_loss(model, singly())) > 0.1


def test_joined_and_cut_documents(model):
    pieces, filled = [], 0
    for ids, mask in (document.values() for document in documents()):
        while ids:
            size = min(len(ids), LENGTH - filled % LENGTH)
            pieces.append(alone(ids[:size], mask[:size]))
            ids, mask, filled = ids[size:], mask[size:], filled + size
    assert_as_singly(model, DataLoader(list(pack(documents(), LENGTH, overlong="cut")), 2), pieces)


@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_streams_and_other_loaders(model):
    stream = ShardedStream([0], whole_packs)
    assert_as_singly(model, DataLoader(stream, 3, num_workers=1, pin_memory=True))
    assert_as_singly(model, data.DataLoader(list(whole_packs()), 3))
    stored = datasets.Dataset.from_list(list(whole_packs()))
    assert_as_singly(model, data.DataLoader(stored, 3, collate_fn=collate_packs))


def test_a_hugging_face_stream_of_packs():
    stream = datasets.IterableDataset.from_generator(whole_packs).map(lambda row: row)
    assert_as_singly(make_model(), DataLoader(stream, 2))


@pytest.mark.parametrize("form", [None, "numpy", "torch"])
def test_packs_in_a_table(form):
    stored = datasets.Dataset.from_list([dict(sorted(row.items())) for row in whole_packs()])
    assert_as_singly(make_model(), DataLoader(stored.with_format(form), 2))


# The RoBERTa of transformers 5.3 makes its mask without the positions.
@pytest.mark.parametrize("name", ["llama", pytest.param("roberta", marks=pytest.mark.newest)])
@pytest.mark.parametrize("attention", ATTENTIONS)
def test_positions_may_count_from_another_number(name, attention):
    texts = [document["input_ids"] for document in documents()]
    rows = [
        {**row, "position_ids": row["position_ids"] + 2} for row in PackedDataset(texts, LENGTH)
    ]
    wanted = [alone(ids, [1] * len(ids)) for ids in texts]
    with flash_on_the_cpu():
        assert_as_singly(make_model(name, attention), data.DataLoader(rows, 2), wanted)


@Scenarios(1)
def test_under_accelerate():
    accelerator = Accelerator(cpu=True)
    for packs in (
        PackedDataset(list(documents()), LENGTH, eos=EOS),
        ShardedStream([0], whole_packs),
    ):
        with flash_on_the_cpu():
            for attention in ATTENTIONS:
                loader = accelerator.prepare(DataLoader(packs, 2))
                assert_as_singly(make_model(attention=attention), loader)


@Scenarios(1)
def test_under_lightning(tmp_path):
    losses = {"train": 0.0, "validate": 0.0}

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = make_model(attention="flash_attention_2").train()

        def training_step(self, batch):
            loss = self.model(**batch, num_items_in_batch=1).loss
            losses["train"] += loss.item()
            return loss

        def validation_step(self, batch):
            losses["validate"] += summed_loss(self.model, [batch])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.0)

    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=1, num_sanity_val_steps=0, default_root_dir=tmp_path, **quiet
    )
    table = PackedDataset(list(documents()), LENGTH, eos=EOS)
    with flash_on_the_cpu():
        trainer.fit(Module(), DataLoader(table, 2), DataLoader(ShardedStream([0], whole_packs), 2))
    wanted = pytest.approx(summed_loss(make_model(), singly()), 1e-5)
    assert losses == {"train": wanted, "validate": wanted}
