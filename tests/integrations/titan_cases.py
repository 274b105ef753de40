"""Cases for test_torchtitan.py, which imports them, and so torchtitan, in a process of its own."""

import sys
import threading
import warnings
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import islice
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh

from seekloader import (
    DataLoader,
    DataWarning,
    PackedDataset,
    ShardedStream,
    StateError,
    Topology,
    pack,
)
from tests.support.ranks import run_ranks

# Importing torchtitan's data imports its models, and its trainer imports loggers and chat
# templates. Nothing here calls these parts, of which the first two come with torch 2.15.
for name in ("analyze_pipeline_activation_liveness", "PipelineStageInfo"):
    vars(pipelining).setdefault(name, type(name, (), {}))
for name in ("renderers", "renderers.configs", "renderers.base", "torch.utils.tensorboard"):
    sys.modules[name] = MagicMock()

from torchtitan.components.checkpointer import DATALOADER, CheckpointManager  # noqa: E402
from torchtitan.components.data import Collator, TextSequence  # noqa: E402
from torchtitan.components.data.loader import DataloaderExhaustedError  # noqa: E402
from torchtitan.components.validator import Validator  # noqa: E402
from torchtitan.config.parallelism import ParallelismConfig  # noqa: E402
from torchtitan.tools import utils  # noqa: E402
from torchtitan.trainer import Trainer  # noqa: E402

from seekloader.integrations.torchtitan import TitanDataLoader  # noqa: E402

utils.device_type = "cpu"  # With no accelerator, it assumes CUDA.
LENGTH = 4
opened = []


def row(number):
    """Its first token names it."""
    return np.full(LENGTH + 1, number, np.uint16)


def read(shard):
    opened.append(shard)
    return map(row, range(4 * shard, 4 * shard + 3 + shard % 2))


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return map(row, range(41))


def table(context):
    return DataLoader([*map(row, range(41))], 2, shuffle=True, num_workers=1)


def shards(context):
    return DataLoader(ShardedStream(range(13), read, lanes=6), 2)


def endless(context):
    return DataLoader(ShardedStream(range(900), read, lanes=6, endless=True), 2)


FINITE = {
    table: list(range(41)),
    shards: [number for number in range(52) if number % 8 != 3],
    lambda context: DataLoader(Stream(), 2): list(range(41)),
}


def build(loader, rank=0, ranks=1, **settings):
    return TitanDataLoader.Config(loader=loader, **settings).build(
        dp_world_size=ranks,
        dp_rank=rank,
        tokenizer=None,
        max_context_length=LENGTH,
        num_tokens_per_microbatch=2 * LENGTH,
    )


def rows_in(microbatches):
    """Those that count for the loss."""
    labels = [label for one in microbatches for label in one.labels[::LENGTH].tolist()]
    return [label for label in labels if label >= 0]


def parallelism(mesh=None):
    """What the trainer and the validator ask of a `ParallelismContext`."""
    return SimpleNamespace(
        dp_enabled=mesh is not None,
        dp_cp_enabled=mesh is not None,
        pp_enabled=False,
        get_mesh=lambda name: mesh,
        get_optional_mesh=lambda name: mesh,
        activate_spmd=nullcontext,
    )


def train(dataloader, mesh, accumulation, steps=1000):
    """Torchtitan's own `train_step`, over an engine that only notes what it is given."""
    trainer, trained = Trainer.__new__(Trainer), []
    trainer.config = trainer.metrics_processor = MagicMock()
    trainer.metrics_processor.should_log.return_value = False
    trainer.gradient_accumulation_steps, trainer.num_pp_microbatches = accumulation, 1
    trainer.engine = MagicMock(device="cpu", parallelism_context=parallelism(mesh))

    def forward_backward(microbatch_groups, global_loss_token_counts, **_):
        assert global_loss_token_counts > 0
        trained.extend(rows_in(one for group in microbatch_groups for one in group))

    trainer.engine.forward_backward = forward_backward
    microbatches = trainer.microbatch_generator(dataloader)
    for _ in range(steps):
        try:
            trainer.train_step(microbatches)
        except DataloaderExhaustedError:
            break
    return trained


class Nothing:
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


def checkpointer(dataloader, folder, mode):
    return CheckpointManager.Config(interval=1, async_mode=mode, keep_latest_k=0).build(
        model_parts=[torch.nn.Linear(1, 1)],
        optimizers=Nothing(),
        lr_schedulers=Nothing(),
        ema=None,
        extra_states={DATALOADER: dataloader},
        sd_adapter=None,
        base_folder=str(folder),
    )


def job(rank, folder, degree, is_resumed):
    """24 tokens of each data rank, at a degree of 2, make a step. The rest are its peers."""
    warnings.simplefilter("error", DataWarning)
    shape = dist.get_world_size() // degree, degree
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("peers", "dp"))["dp"]
    found = []
    for number, loader in enumerate([*FINITE, endless]):
        settings = {"repeat": loader is endless, "num_tokens_per_train_step": 48}
        dataloader = build(loader, mesh.get_local_rank(), degree, **settings)
        manager = checkpointer(dataloader, folder / str(number), ("async", "disabled")[number % 2])
        opened.clear()
        if is_resumed:
            assert manager.load()
            found.append(train(dataloader, mesh, 6 // degree, 2 if loader is endless else 1000))
            assert loader is not endless or len(opened) < 15  # Its past is over 20 for each rank.
        else:
            steps = 20 if loader is endless else 2
            found.append(train(dataloader, mesh, 6 // degree, steps))
            assert manager.save(steps)
            if loader is endless:  # It goes on while the save does.
                found.append(train(dataloader, mesh, 6 // degree, 2))
            manager.maybe_wait_for_saving()
        dataloader.close()
        manager.close()
    return found


def case_resumes_at_another_degree(folder):
    saved = run_ranks(4, job, folder, 2, False, timeout=90)
    assert saved[:2] == saved[2:]
    for processes, degree in ((3, 3), (2, 1)):
        resumed = run_ranks(processes, job, folder, degree, True, timeout=90)[:degree]
        for number, wanted in enumerate(FINITE.values()):
            trained = [one for rank in saved[:2] + resumed for one in rank[number]]
            assert sorted(trained) == wanted, (degree, number)
        after = [sorted(one for rank in run for one in rank[-1]) for run in (saved[:2], resumed)]
        assert after[0] == after[1]


def case_repeats_and_ends(folder):
    for loader, wanted in FINITE.items():
        dataloader, epoch = build(loader), -(-len(wanted) // 2)
        first = rows_in(islice(dataloader, 1))
        state = dataloader.state_dict()
        rest = rows_in(islice(dataloader, 2 * epoch - 1))
        assert Counter(first + rest) == Counter(2 * wanted)
        next(dataloader)
        dataloader.load_state_dict(state)
        assert rows_in(islice(dataloader, 2 * epoch - 1)) == rest
        dataloader.close()

        once = build(loader, repeat=False)
        assert sorted(rows_in(islice(once, epoch))) == wanted
        ended = build(loader, repeat=False)
        ended.load_state_dict(once.state_dict())
        assert list(once) == list(ended) == []
    one_batch = build(lambda context: DataLoader([row(7)], 2))
    assert rows_in(islice(one_batch, 3)) == [7, 7, 7]
    assert one_batch.loader.last_batch.epoch == 2


class Model(torch.nn.Module):
    def preprocess_inputs(self, given, **_):
        return given["input"], given["labels"], {}, None

    def forward(self, tokens):
        return tokens


def validate(rank, ranks, steps):
    """The loss of a token is its value."""
    mesh, metrics = init_device_mesh("cpu", (ranks,)) if ranks > 1 else None, MagicMock()
    config = Validator.Config(steps=steps, dataloader=TitanDataLoader.Config(loader=table))
    validator = config.build(
        parallelism=ParallelismConfig(),
        dp_world_size=ranks,
        dp_rank=rank,
        tokenizer=None,
        parallelism_context=parallelism(mesh),
        loss_fn=lambda tokens, labels: (tokens[labels >= 0].sum().double(), None),
        metrics_processor=metrics,
        seq_len=LENGTH,
        num_tokens_per_microbatch=2 * LENGTH,
    )
    for step in (1, 2):
        validator.validate([Model()], step)
    return [call.kwargs["loss"] for call in metrics.log_validation.call_args_list]


def case_validation_leaves_out_padding(folder):
    assert run_ranks(1, validate, 1, -1) == [[20, 20]]
    assert run_ranks(3, validate, 3, 7, timeout=60) == [[20, 20]] * 3


def only(*rows, **settings):
    return next(build(lambda context: DataLoader(rows, 2), **settings))


def case_rows_become_microbatches(folder):
    documents = [[11, 12], [21, 22, 23]]
    packs = only(*pack(documents, LENGTH, eos=1))
    assert packs.input.tolist() == [11, 12, 1, 21, 22, 23, 1, 0]
    assert packs.labels.tolist() == [12, 1, -100, -100, 23, 1, -100, -100]
    assert packs.positions.tolist() == [0, 1, 2, 0, 0, 1, 2, 0]
    assert packs.padding_mask.tolist()[4:] == [False, False, False, True]
    assert packs.loss_token_counts == 4
    whole = next(build(lambda context: DataLoader(PackedDataset(documents, LENGTH), 2)))
    assert sorted(whole.labels[whole.labels >= 0].tolist()) == [12, 22, 23]

    padded = {"input_ids": [0, 5, 6, 0], "attention_mask": [0, 1, 1, 0]}
    tokenised = only(padded, {"input_ids": [7, 8, 9], "labels": [-100, -100, 9]})
    assert tokenised.labels.tolist() == [-100, 6, -100, -100, -100, 9, -100, -100]
    assert tokenised.padding_mask.tolist() == [1, 0, 0, 1, 0, 0, 0, 1]
    assert tokenised.positions.tolist()[:4] == [0, 0, 1, 2]
    for name in ("assistant_masks", "completion_mask"):
        answered = only({"input_ids": [5, 6, 7, 8], "labels": None, name: [0, 0, 1, 1]})
        assert answered.labels.tolist()[:4] == [-100, 7, 8, -100]
    theirs = TextSequence(input_ids=np.array([4, 5]), labels=np.array([5, 6]))
    mixed = only(torch.tensor([1, 2, 3]), theirs, num_mtp_layers=1)
    assert (mixed.input[:4].tolist(), mixed.labels[:4].tolist()) == ([1, 2, 4, 5], [2, 3, 5, 6])
    assert mixed.loss_token_counts.shape == (2,)


class Noisy(Collator):
    @dataclass(kw_only=True, slots=True)
    class Config(Collator.Config):
        pass

    def __init__(self, config, *, context):
        pass

    def __call__(self, rows):
        return rows, torch.rand(()).item()


def case_another_collator(folder):
    def words(context):
        return DataLoader(["a", "b", "c"], 1)

    first, second = (build(words, collator=Noisy.Config()) for _ in range(2))
    assert next(first)[0] == ["a"]
    second.load_state_dict(first.state_dict())
    assert list(islice(first, 4)) == list(islice(second, 4))


def case_refusals(folder):
    rows = [*map(row, range(8))]
    for arguments, cause in [
        ({"auto_commit": False}, "auto_commit"),
        ({"tail": "exact"}, "hang"),
        ({"topology": Topology(0, 3)}, "but torchtitan has"),
        ({"collate_fn": np.stack}, "collate_fn"),
        ({"device": "cpu"}, "device="),
        ({"batch_size": None}, "batch_size"),
    ]:
        with pytest.raises(ValueError, match=cause):
            build(lambda context, arguments=arguments: DataLoader(rows, **arguments), 0, 2)
    for error, cause, call in [
        (TypeError, "must return", lambda: build(lambda context: rows)),
        (TypeError, "Tokenise", lambda: only("text")),
        (ValueError, "max_context_length", lambda: only(range(7))),
        (ValueError, "max_num_documents", lambda: only(*rows, max_num_documents=1)),
        (ValueError, "multiple", lambda: build(table, num_tokens_per_train_step=12)),
        (ValueError, "takes 1 row", lambda: build(table, collator=Noisy.Config())),
        (ValueError, "no batch", only),
    ]:
        with pytest.raises(error, match=cause):
            call()
    with pytest.raises(StateError, match="exclude_from_loading"):
        build(table).load_state_dict(build(shards).state_dict())

    dataloader = build(shards)
    prefetcher = threading.Thread(target=lambda: list(islice(dataloader, 3)))
    prefetcher.start()
    prefetcher.join()
    with pytest.raises(RuntimeError, match="thread"):
        dataloader.state_dict()
