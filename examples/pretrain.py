"""Pretrain a small language model on two sources of text, tokenised, packed and mixed as it goes.

    python examples/pretrain.py run/

trains once without a break. It then trains again, is killed on 2 ranks, resumes on 3, and compares
the weights. The text is Python's own source code and documentation, written to Parquet first.
Under torchrun, the same command only trains, and goes on from the folder's checkpoint.
"""

import argparse
import multiprocessing
import os
import signal
import sysconfig
import tempfile
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.distributed as dist
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from seekloader import DataLoader, ShardedStream, pack

LENGTH, GLOBAL_BATCH, SAVE_EVERY = 32, 12, 5
SHARES = {"code": 0.25, "prose": 0.75}


def write_corpus(folder):
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))[:40]
    texts = {"code": [path.read_text("utf-8") for path in modules], "prose": topics.values()}
    for name, whole in texts.items():
        parts = [part for text in whole for part in text.split("\n\n")]
        pq.write_table(pa.table({"text": parts}), folder / f"{name}.parquet", row_group_size=50)


def read(tokenizer, shard):
    path, row_group = shard
    with pq.ParquetFile(path) as file:
        texts = file.read_row_group(row_group)["text"].to_pylist()
    documents = tokenizer(texts, verbose=False)["input_ids"]
    yield from pack(documents, LENGTH, eos=tokenizer.eos_token_id)


def make_loader(folder, tokenizer):
    streams = []
    for name in SHARES:
        path = folder / f"{name}.parquet"
        shards = [(path, row_group) for row_group in range(pq.read_metadata(path).num_row_groups)]
        streams.append(ShardedStream(shards, partial(read, tokenizer), lanes=8))
    # Packs are equally long, so shares of samples are shares of tokens.
    mixture = ShardedStream.mix(streams, list(SHARES.values()))
    return DataLoader(mixture, GLOBAL_BATCH // dist.get_world_size(), num_workers=1)


def train(args, checkpoint, die_at=None):
    tokenizer = AutoTokenizer.from_pretrained(args.tokenizer)
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **sizes))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    loader, start = make_loader(args.folder, tokenizer), 0
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        loader.load_state_dict(saved["loader"])
        start = saved["step"]
    ddp, first = torch.nn.parallel.DistributedDataParallel(model), dist.get_rank() == 0
    if first:
        print(f"{checkpoint.stem}: {dist.get_world_size()} ranks, from step {start}", flush=True)

    for step, batch in zip(range(start + 1, args.steps + 1), loader, strict=False):
        # With a fixed divisor, a token's weight does not depend on which rank has it.
        loss = ddp(**batch, num_items_in_batch=batch["labels"].numel()).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step == die_at:
            os.kill(os.getpid(), signal.SIGKILL)
        if step % SAVE_EVERY == 0 or step == args.steps:
            saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            saved |= {"loader": loader.gather_state(), "step": step}  # on every rank
            if first:
                torch.save(saved, checkpoint.with_suffix(".partial"))
                checkpoint.with_suffix(".partial").replace(checkpoint)
                packs = dict(zip(SHARES, loader.dataset.consumed, strict=True))
                print(f"  step {step}: loss {loss.item():.3f}, packs {packs}", flush=True)
    dist.barrier()


def run_rank(rank, ranks, store, *arguments):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)
    train(*arguments)


def launch(ranks, *arguments):
    with tempfile.TemporaryDirectory() as folder:
        jobs = [(rank, ranks, f"{folder}/store", *arguments) for rank in range(ranks)]
        processes = [multiprocessing.Process(target=run_rank, args=job) for job in jobs]
        for process in processes:
            process.start()
        for process in processes:
            process.join()


def compare(args):
    unbroken, broken = args.folder / "unbroken.pt", args.folder / "broken.pt"
    for checkpoint in (unbroken, broken):
        checkpoint.unlink(missing_ok=True)
    write_corpus(args.folder)
    launch(2, args, unbroken)
    launch(2, args, broken, args.steps * 2 // 3)
    print("  killed", flush=True)
    launch(3, args, broken)
    ours, theirs = (torch.load(path)["model"] for path in (broken, unbroken))
    gap = max((ours[name] - theirs[name]).abs().max().item() for name in ours)
    print(f"The weights differ from the unbroken run's by at most {gap:.1e}.")
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, nargs="?", default=Path("pretrain-run"))
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--tokenizer", default="openai-community/gpt2", help="a name or a folder")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    if not dist.is_torchelastic_launched():
        compare(args)
        return
    dist.init_process_group("gloo")
    if dist.get_rank() == 0:
        write_corpus(args.folder)
    dist.barrier()
    train(args, args.folder / "checkpoint.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
