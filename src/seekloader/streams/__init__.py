"""Iterable datasets.

Each worker, or the loop's process alone, has a reader with an iterator of its own. With each batch
a reader sends its `ReaderState`, which is enough to bring a new iterator to the same place and to
check that it got there. The loader's state holds those of the batches last handed over.

In the loop's process:

- `source` answers the loader, and `stream_pass` makes steps of the batches from `scheduling`.
- `state` has the values that the ledger holds, and `saving` their saved form.
- `ending` is how ranks with streams of their own agree on an epoch's last step.

In each reader's:

- `reader` replies with batches, which `chunks` reads ahead and `collating` makes. After a change of
  batch size, `recutting` chooses their rows.
- `opener` brings the dataset to the start of a pass, and `resuming` to a place in one.
- `attributes` undoes what was read ahead of a dataset that has no state, and `files` finds where
  that cannot be done.

`traits` and `hugging_face` say what is known of a stream from its class.
"""
