"""A causal model's loss on packs is its loss on the documents one by one."""

import random

import datasets
import pytest
import torch
import transformers

from seekloader import DataLoader, PackedDataset, pack

LENGTH, EOS = 24, 1
SIZE = {"vocab_size": 50, "num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": 16}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**SIZE, intermediate_size=16, initializer_range=0.5),
    "gpt2": lambda: transformers.GPT2Config(**SIZE, initializer_range=0.5),
}


def documents():
    draw = random.Random(0)
    for size in (3, 17, 1, 9, 23, 5, 12, 2, 8):
        ids = [draw.randrange(2, 50) for _ in range(size)]
        yield {"input_ids": ids, "labels": [-100] * (size // 3) + ids[size // 3 :]}


def summed_loss(model, batches):
    return sum(model(**batch, use_cache=False, num_items_in_batch=1).loss for batch in batches)


def alone(ids, labels):
    return {"input_ids": torch.tensor([ids]), "labels": torch.tensor([labels])}


@pytest.fixture(params=[(name, how) for name in CONFIGS for how in ("sdpa", "eager")], ids=str)
def model(request):
    name, attention = request.param
    torch.manual_seed(0)
    auto = transformers.AutoModelForCausalLM
    with torch.no_grad():
        yield auto.from_config(CONFIGS[name](), attn_implementation=attention).eval()


def test_whole_documents(model):
    table = datasets.Dataset.from_list(list(documents()))
    loader = DataLoader(PackedDataset(table, LENGTH, eos=EOS), batch_size=2)
    singly = [alone([*d["input_ids"], EOS], [*d["labels"], EOS]) for d in documents()]
    torch.testing.assert_close(summed_loss(model, loader), summed_loss(model, singly))

    leaking = [{"input_ids": b["input_ids"], "labels": b["labels"]} for b in loader]
    assert abs(summed_loss(model, leaking) - summed_loss(model, singly)) > 0.1


def test_joined_and_cut_documents(model):
    singly, filled = [], 0
    for ids, labels in (document.values() for document in documents()):
        while ids:
            size = min(len(ids), LENGTH - filled % LENGTH)
            singly.append(alone(ids[:size], labels[:size]))
            ids, labels, filled = ids[size:], labels[size:], filled + size
    loader = DataLoader(list(pack(documents(), LENGTH)), batch_size=2)
    torch.testing.assert_close(summed_loss(model, loader), summed_loss(model, singly))
