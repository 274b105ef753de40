"""Parquet text to packed batches: ShardedStream beside Zephon, `datasets` and the bare tokenizer.

See docs/performance.md. The text is Python's own library, and every contender has a fresh process.
"""

import argparse
import multiprocessing
import os
import pickle
import random
import statistics
import sysconfig
import tempfile
import time
import warnings
from functools import cache, partial
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import NamedTuple

os.environ |= {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import report
from contenders import endless
from harness import apart, medians
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.utils import data
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from seekloader import DataLoader, ShardedStream, pack

BATCH, WORKERS, FILES = 8, 2, 8
OURS, ZEPHON, DATASETS, BARE = "seekloader", "Zephon", "`datasets`", "The bare tokenizer"


class Setting(NamedTuple):
    folder: Path
    tokenizer: object
    length: int = 1024
    row_group: int = 512
    row_groups: int = 4  # An epoch is then one of Zephon's chunks, so it reads no more than others.
    steps: tuple = (100, 650, 1000, 10_000)  # At 650 the lanes are near their shards' ends.
    compared_at: int = 1000
    rounds: int = 3

    @property
    def files(self):
        return [str(self.folder / f"{number}.parquet") for number in range(FILES)]

    @property
    def shards(self):
        return [(file, group) for file in self.files for group in range(self.row_groups)]


def write_corpus(setting):
    """Stretches of the library, of about 700 tokens. Each file repeats one of two row groups."""
    library, size = Path(sysconfig.get_path("stdlib")), 3 * setting.length // 2
    paths = sorted(library.glob("*.py")) + sorted(library.glob("[ae]*/*.py"))
    text = "".join(path.read_text("utf-8") for path in paths)
    for number, file in enumerate(setting.files):
        draw = random.Random(number % 2)
        starts = [draw.randrange(len(text)) for _ in range(setting.row_group)]
        texts = [text[start : start + draw.randint(size // 4, size * 7 // 4)] for start in starts]
        table = pa.table({"text": texts * setting.row_groups})
        pq.write_table(table, file, row_group_size=setting.row_group, use_dictionary=False)
    yield


def texts_of(shard):
    with pq.ParquetFile(shard[0]) as file:
        return file.read_row_group(shard[1])["text"].to_pylist()


def tokenize(setting, texts):
    for start in range(0, len(texts), 32):
        part = texts[start : start + 32]
        yield from setting.tokenizer(part, return_attention_mask=False)["input_ids"]


def packs_of(setting, texts):
    return pack(tokenize(setting, texts), setting.length, eos=setting.tokenizer.eos_token_id)


def ours(setting):
    stream = ShardedStream(setting.shards, lambda s: packs_of(setting, texts_of(s)))
    loader = DataLoader(stream, BATCH, num_workers=WORKERS)
    return loader, loader.state_dict, loader.load_state_dict


def torchdata(setting):
    """With no shuffle buffer, which its state would leave out."""
    from datasets import IterableDataset
    from torchdata.stateful_dataloader import StatefulDataLoader

    def to_packs(batch):
        packs = list(packs_of(setting, batch["text"]))
        return {name: [one[name] for one in packs] for name in packs[0]}

    rows = IterableDataset.from_parquet(setting.files)
    rows = rows.map(to_packs, batched=True, remove_columns="text")
    loader = StatefulDataLoader(rows, BATCH, num_workers=WORKERS)
    return loader, loader.state_dict, loader.load_state_dict


def zephon(setting, **options):
    from zephon import Dataset, MixtureSpec, Pipeline, StaticMixtureWorkSource

    datasets, mixture = [Dataset.from_path("text", str(setting.folder))], MixtureSpec({"text": 1})
    if setting.row_group < 100:  # It refuses a chunk that is larger than the data.
        options["chunk_size"] = setting.row_group
    pipeline = (
        Pipeline(StaticMixtureWorkSource(datasets, mixture, **options))
        .tokenize(
            setting.tokenizer,
            field="text",
            add_attention_mask=False,
            special_tokens="eos",
        )
        .pack_flat(setting.length, algorithm="wrap")
        .batch(BATCH)
    )

    class Batches:
        def __iter__(self):
            return (batch.to_training(return_labels=True) for batch in pipeline)

    return Batches(), pipeline.checkpoint, pipeline.restore


CONTENDERS = {
    OURS: ours,
    ZEPHON: zephon,
    "Zephon, chunks of 1,024": partial(zephon, chunk_size=1024),
    DATASETS: torchdata,
}


def run(name, setting):
    """Tokens a second over an epoch, and a pickled state from within it.

    The clock runs from before the first read until after the last, so reading ahead gains nothing.
    """
    loader, save, _ = CONTENDERS[name](setting)
    started, tokens = time.perf_counter(), 0
    for step, batch in enumerate(loader, 1):
        tokens, ended = tokens + batch["input_ids"].numel(), time.perf_counter()
        if step == setting.compared_at:
            state = pickle.dumps(save())
    yield tokens / (ended - started), state


def other_states(setting):
    """Our states at the other steps. With packs kept, it takes seconds."""
    packs = cache(lambda odd: list(packs_of(setting, texts_of((setting.files[odd], 0)))))
    stream = ShardedStream(setting.shards, lambda s: iter(packs(setting.files.index(s[0]) % 2)))
    loader, wanted = DataLoader(stream, BATCH), set(setting.steps) - {setting.compared_at}
    loader.load_state_dict(ours(setting)[1]())  # for the lanes and windows of a run with workers
    batches = enumerate(islice(endless(loader), max(wanted)), 1)
    yield {step: pickle.dumps(loader.state_dict()) for step, _ in batches if step in wanted}


def resume(name, setting, state):
    """Seconds from loading a state to the first batch."""
    loader, _, load = CONTENDERS[name](setting)
    started = time.perf_counter()
    load(pickle.loads(state))
    next(batches := iter(loader))
    yield time.perf_counter() - started
    del batches


def bare(setting):
    """Tokens a second of as many processes as workers, which get their text in memory.

    Like a loader, they are timed from their start, over all of an epoch's text.
    """
    context = multiprocessing.get_context("fork")
    texts = [texts_of(shard) for shard in setting.shards]
    total = context.Value("q")

    def count(number):
        tokens = sum(len(ids) for part in texts[number::WORKERS] for ids in tokenize(setting, part))
        with total.get_lock():
            total.value += tokens

    processes = [context.Process(target=count, args=(number,)) for number in range(WORKERS)]
    started = time.perf_counter()
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    yield total.value / (time.perf_counter() - started)


def shards_in_a_batch(setting):
    """For each library's default shuffle, how many of 32 files a batch of 32 rows has rows of."""
    from datasets import IterableDataset
    from zephon import Dataset, MixtureSpec, Pipeline, StaticMixtureWorkSource

    (folder := setting.folder / "numbers").mkdir()
    files, rows = [str(folder / f"{number}.parquet") for number in range(32)], 8 * setting.row_group
    for number, file in enumerate(files):
        pq.write_table(pa.table({"text": [number] * rows}), file)
    stream = ShardedStream(files, lambda file: iter(texts_of((file, 0))))
    shuffled = IterableDataset.from_parquet(files).shuffle(seed=0)
    source = StaticMixtureWorkSource(
        [Dataset.from_path("text", str(folder))],
        MixtureSpec({"text": 1}),
        **({"chunk_size": rows} if rows < 512 else {}),
    )
    batches = {
        OURS: DataLoader(stream, 32, num_workers=WORKERS, collate_fn=list),
        DATASETS: (b["text"].tolist() for b in data.DataLoader(shuffled, 32, num_workers=WORKERS)),
        ZEPHON: ([row.payload["text"] for row in b.records] for b in Pipeline(source).batch(32)),
    }
    yield {
        name: statistics.mean(len(set(map(int, batch))) for batch in islice(each, 200))
        for name, each in batches.items()
    }


def token_files(setting):
    """The slowest resume of flat files of tokens, as nanoGPT keeps them, over our steps."""
    files = [setting.folder / f"{number}.bin" for number in range(FILES)]
    for number, file in enumerate(files):
        size = (2 * max(setting.steps) * BATCH // FILES, setting.length)
        np.random.default_rng(number).integers(50_000, size=size, dtype=np.uint16).tofile(file)

    def build():
        def read(file):
            return np.memmap(file, np.uint16, "r").reshape(-1, setting.length)

        stream = ShardedStream(files, read, transform=lambda row: row.astype(np.int64))
        return DataLoader(stream, BATCH)

    first, times = build(), []
    for step, _ in enumerate(islice(first, max(setting.steps)), 1):
        if step in setting.steps:
            started, loader = time.perf_counter(), build()
            loader.load_state_dict(first.state_dict())
            next(iter(loader))
            times.append(time.perf_counter() - started)
    yield max(times)


def once(measurement, *arguments):
    with apart(measurement, *arguments) as advance:
        return advance()


def measure(setting, names):
    once(write_corpus, setting)
    rates, saved, resumes, sizes = {name: [] for name in (BARE, *names)}, {}, {}, {}
    for _ in range(setting.rounds):
        rates[BARE].append(once(bare, setting))
        for name in names:
            print(f"{name} ...", flush=True)
            rate, saved[name] = once(run, name, setting)
            rates[name].append(rate)
    for name, state in saved.items():
        sizes[name], states = len(state), {setting.compared_at: state}
        if name == OURS:
            states |= once(other_states, setting)
        for step, state in states.items():
            resumes[name, step] = once(resume, name, setting, state)
    return medians(rates), resumes, sizes, once(shards_in_a_batch, setting)


def tables(setting, rates, resumes, sizes, mixed, token_resume):
    middle = setting.compared_at
    rows = [
        [name, report.number(rate), f"{rate / rates[BARE]:.2f}"]
        + (
            [report.duration(resumes[name, middle]), f"{sizes[name]:,}"]
            if name in sizes
            else [""] * 2
        )
        + [f"{mixed[name]:.1f}" if name in mixed else ""]
        for name, rate in rates.items()
    ]
    header = ["", "Tokens a second", "Of the tokenizer", f"Resume at step {middle:,}"]
    others = [step for step in setting.steps if step != middle]
    times = ", ".join(f"{report.duration(resumes[OURS, step])} at step {step:,}" for step in others)
    packages = ", ".join(f"{n} {version(n)}" for n in ("zephon", "datasets", "tokenizers"))
    return (
        f"{report.table([*header, 'Bytes of state', 'Shards in a batch'], rows)}\n\n"
        f"That is **{rates[OURS] / rates[ZEPHON]:.1f}** times Zephon's tokens, and a resume "
        f"**{resumes[ZEPHON, middle] / resumes[OURS, middle]:.1f}** times sooner.\n"
        f"Other resumes take {times}.\n"
        f"Token files resume in at most **{report.duration(token_resume)}** at those steps.\n"
        f"Versions: {packages}."
    )


def byte_tokenizer():
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: n for n, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<eos>")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--write", action="store_true", help="update docs/performance.md")
    mode.add_argument("--tiny", action="store_true", help="only show that it runs")
    parser.add_argument("--all", action="store_true", help="also Zephon with small chunks")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "This DataLoader will create|.*set_vital")
    names = [name for name in CONTENDERS if args.all or "chunks" not in name]
    with tempfile.TemporaryDirectory() as folder:
        if args.tiny:
            setting = Setting(Path(folder), byte_tokenizer(), 16, 10, 1, (1, 2, 30), 2, 1)
        else:
            gpt2 = AutoTokenizer.from_pretrained("openai-community/gpt2", model_max_length=10**6)
            setting = Setting(Path(folder), gpt2)
        text = tables(setting, *measure(setting, names), once(token_files, setting))
    print(f"\n{text}")
    if args.write:
        report.write({"pretraining": text}, None)


if __name__ == "__main__":
    main()
