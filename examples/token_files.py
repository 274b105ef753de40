"""Train a tiny language model on flat token files, and double its context length after an epoch.

    python examples/token_files.py run/

The files are as nanoGPT keeps them: tokens of 16 bits, one after another. If the folder has no
`*.bin`, some are written, with the bytes of Python's documentation as tokens. Stop it at any time
and run it again: it goes on from its checkpoint, and reads nothing again.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from torch import nn

from seekloader import DataLoader, ShardedStream

CONTEXTS = (16, 32)  # by epoch
TOKENS_A_STEP, SAVE_EVERY, WIDTH = 1024, 5, 32


class TokenRows:
    """A file as rows of `context` tokens, each with one more for the last target."""

    context = CONTEXTS[0]

    def __call__(self, path):
        tokens = np.memmap(path, np.uint16, "r")
        # A view, which reads nothing. The loader shuffles a sequence whole, and shares it out.
        return np.lib.stride_tricks.sliding_window_view(tokens, self.context + 1)[:: self.context]


def to_example(row):
    tokens = torch.from_numpy(row.astype(np.int64))
    return tokens[:-1], tokens[1:]


class Model(nn.Module):
    def __init__(self, vocabulary):
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, WIDTH)
        self.positions = nn.Embedding(max(CONTEXTS), WIDTH)
        self.layer = nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, dropout=0, batch_first=True)
        self.head = nn.Linear(WIDTH, vocabulary)

    def forward(self, tokens):
        length = tokens.shape[1]
        mask = nn.Transformer.generate_square_subsequent_mask(length)
        hidden = self.tokens(tokens) + self.positions.weight[:length]
        return self.head(self.layer(hidden, mask, is_causal=True))


def write_files(folder):
    text = np.frombuffer("".join(topics.values()).encode()[:24_000], np.uint8)
    for number, part in enumerate(np.split(text, [5_000, 16_000])):
        part.astype(np.uint16).tofile(folder / f"train_{number}.bin")


def train(folder, vocabulary=256, stop_at=None):
    """Returns the model, and the loss and the batch's shape at each step of this call."""
    if not any(folder.glob("*.bin")):
        write_files(folder)
    torch.manual_seed(0)
    model, rows = Model(vocabulary), TokenRows()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    stream = ShardedStream(sorted(folder.glob("*.bin")), rows, transform=to_example)
    loader = DataLoader(stream, TOKENS_A_STEP // rows.context, num_workers=2)

    parts, log = {"model": model, "optimizer": optimizer, "loader": loader}, []
    if (checkpoint := folder / "checkpoint.pt").exists():
        for name, state in torch.load(checkpoint).items():
            parts[name].load_state_dict(state)

    for epoch in loader.epochs(len(CONTEXTS)):
        # A place counts rows, so their length may change only between epochs.
        rows.context = CONTEXTS[epoch]
        loader.batch_size = TOKENS_A_STEP // rows.context
        for inputs, targets in loader:
            if (step := loader.last_batch.step) == stop_at:
                return model, log
            loss = nn.functional.cross_entropy(model(inputs).transpose(1, 2), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            log.append((loss.item(), tuple(inputs.shape)))
            if (step + 1) % SAVE_EVERY == 0:
                states = {name: part.state_dict() for name, part in parts.items()}
                torch.save(states, checkpoint.with_suffix(".partial"))
                checkpoint.with_suffix(".partial").replace(checkpoint)
                print(f"step {step + 1}, context {rows.context}: loss {loss.item():.3f}")
    return model, log


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, nargs="?", default=Path("token-run"))
    parser.add_argument("--vocabulary", type=int, default=256, help="50257 for GPT-2's tokens")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    train(args.folder, args.vocabulary)
