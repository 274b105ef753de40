"""Parquet text to packed batches: ShardedStream beside Zephon, `datasets` and the bare tokenizer.

See docs/sharded.md. The text is Python's own library, and every contender has a fresh process.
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

import pyarrow as pa
import pyarrow.parquet as pq
import report
from harness import apart
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from seekloader import DataLoader, ShardedStream, pack

BATCH, WORKERS, FILES = 8, 2, 8
OURS, ZEPHON, BARE = "seekloader", "Zephon", "The bare tokenizer"


class Setting(NamedTuple):
    folder: Path
    tokenizer: object
    length: int = 1024
    row_group: int = 1000
    row_groups: int = 5
    steps: tuple = (100, 1000, 10_000)
    rounds: int = 2

    @property
    def files(self):
        return [str(self.folder / f"{number}.parquet") for number in range(FILES)]

    @property
    def shards(self):
        return [(file, group) for file in self.files for group in range(self.row_groups)]


def write_corpus(setting):
    """Stretches of the library, of about 700 tokens. Each file repeats one row group."""
    library, size = Path(sysconfig.get_path("stdlib")), 3 * setting.length // 2
    paths = sorted(library.glob("*.py")) + sorted(library.glob("[ae]*/*.py"))
    text = "".join(path.read_text("utf-8") for path in paths)
    draw = random.Random(0)
    for file in setting.files:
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
    stream = ShardedStream(setting.shards, lambda s: packs_of(setting, texts_of(s)), endless=True)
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
    "`datasets` under torchdata": torchdata,
}


def run(name, setting, steps):
    """Tokens a second from the first batch on, and the pickled state after the last."""
    loader, save, _ = CONTENDERS[name](setting)
    batches = iter(loader)
    times = [time.perf_counter() for _ in islice(batches, steps)]
    yield (steps - 1) * BATCH * setting.length / (times[-1] - times[0]), pickle.dumps(save())


def far_states(setting):
    """Our states at the first and last of the steps. With packs kept, it takes seconds."""
    packs = cache(lambda file: list(packs_of(setting, texts_of((file, 0)))))
    stream = ShardedStream(setting.shards, lambda s: iter(packs(s[0])), endless=True)
    loader, (early, _, late) = DataLoader(stream, BATCH), setting.steps
    loader.load_state_dict(ours(setting)[1]())  # for the lanes and windows of a run with workers
    steps = (step for step, _ in enumerate(islice(loader, late), 1) if step in (early, late))
    yield {step: pickle.dumps(loader.state_dict()) for step in steps}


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

    They tokenize about as much as a loader does, so that their start weighs no more than its.
    """
    context = multiprocessing.get_context("fork")
    texts = [texts_of(shard) for shard in setting.shards[::3][:12]]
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


def once(measurement, *arguments):
    with apart(measurement, *arguments) as advance:
        return advance()


def measure(setting, names):
    once(write_corpus, setting)
    rates, resumes, sizes, middle = {BARE: once(bare, setting)}, {}, {}, setting.steps[1]
    for name in names:
        print(f"{name} ...", flush=True)
        rates[name], state = once(run, name, setting, middle)
        sizes[name], states, rounds = len(state), {middle: state}, 1
        if name == OURS:
            states, rounds = states | once(far_states, setting), setting.rounds
        for step, state in states.items():
            times = [once(resume, name, setting, state) for _ in range(rounds)]
            resumes[name, step] = statistics.median(times)
    return rates, resumes, sizes


def tables(setting, rates, resumes, sizes):
    early, middle, late = setting.steps
    rows = [
        [name, report.number(rate), f"{rate / rates[BARE]:.2f}"]
        + (
            [report.duration(resumes[name, middle]), f"{sizes[name]:,}"]
            if name in sizes
            else ["", ""]
        )
        for name, rate in rates.items()
    ]
    header = ["", "Tokens a second", "Against the tokenizer", f"Resume at step {middle:,}"]
    text = (
        f"seekloader resumes in {report.duration(resumes[OURS, early])} at step {early:,}, and in "
        f"{report.duration(resumes[OURS, late])} at step {late:,}."
    )
    if ZEPHON in rates:
        text += (
            f" Against Zephon's default, it gives {rates[OURS] / rates[ZEPHON]:.1f} times the "
            f"tokens,\nand resumes {resumes[ZEPHON, middle] / resumes[OURS, middle]:.1f} times "
            f"sooner at step {middle:,}."
        )
    packages = ", ".join(f"{n} {version(n)}" for n in ("zephon", "datasets", "tokenizers"))
    machine = report.machine().split("\n")[0]
    versions = f"Versions: torch {version('torch')}, torchdata {version('torchdata')}, {packages}."
    return f"{report.table([*header, 'Bytes of state'], rows)}\n\n{text}\n\n{machine}\n{versions}"


def byte_tokenizer():
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: n for n, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<eos>")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--write", action="store_true", help="update docs/sharded.md")
    mode.add_argument("--tiny", action="store_true", help="only show that it runs")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "This DataLoader will create|.*set_vital")
    names = [name for name in CONTENDERS if not (args.tiny and "chunks" in name)]
    with tempfile.TemporaryDirectory() as folder:
        if args.tiny:
            setting = Setting(Path(folder), byte_tokenizer(), 16, 10, 1, (1, 2, 3), 1)
        else:
            gpt2 = AutoTokenizer.from_pretrained("openai-community/gpt2", model_max_length=10**6)
            setting = Setting(Path(folder), gpt2)
        text = tables(setting, *measure(setting, names))
    print(f"\n{text}")
    if args.write:
        page = report.DOCS / "sharded.md"
        before, rest = page.read_text().split("<!-- speed -->")
        after = rest.split("<!-- /speed -->")[1]
        page.write_text(f"{before}<!-- speed -->\n\n{text}\n\n<!-- /speed -->{after}")


if __name__ == "__main__":
    main()
