"""Trying a model on two tiny packed documents, to see that it keeps them apart."""

import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed, nn

from seekloader.errors import warn
from seekloader.integrations.transformers.packs import is_packed, model_inputs, signature_of
from seekloader.objects.recognise import is_a
from seekloader.packing.batches import NO_LOSS

_SIZE = 4  # tokens in each
_ROUNDING = 1e-6  # of a gradient, beside the largest


class LeakTrial:
    """Tries a trainer's model before the first step in which it meets packs."""

    def __init__(self) -> None:
        self._model, self._rows = 0, 0  # the model's id, and the rows that it was tried on

    def before(self, trainer: Any, batches: Sequence[Any], is_training: bool) -> None:
        """All ranks must call it for each step, with or without packs."""
        args = trainer.args
        size = args.train_batch_size if is_training else args.eval_batch_size
        if is_training and trainer.get_cp_size() > 1 and any(map(is_packed, batches)):
            raise ValueError(
                "Context parallelism drops the attention mask, so packed documents would attend to "
                "each other. Train without it, or on unpacked examples. To accept the leak, pass "
                "check_packs=False to the Trainer."
            )
        # Some kernels find the documents only in a batch of one pack, and some take no other.
        rows = min(size // max(args.n_gpu, 1), 2)
        if self._model == id(trainer.model) and self._rows >= rows:
            return
        tokens = (int(batch["input_ids"].max()) for batch in batches if is_packed(batch))
        largest = max(tokens, default=-1)
        if args.world_size > 1 and _is_sharded(trainer):
            # Its forward pass needs every rank, also those whose rows are no packs.
            shared = torch.tensor(largest, device=args.device)
            distributed.all_reduce(shared, distributed.ReduceOp.MAX)
            largest = int(shared)
        if largest >= 0:
            _refuse_leaks(trainer, max(largest + 1, 2), rows)
            self._model, self._rows = id(trainer.model), rows


def _refuse_leaks(trainer: Any, vocabulary: int, rows: int) -> None:
    """Raise if the second document of a pack depends on the first, in a batch of `rows` packs.

    Ranks have the same weights, so they reach the same verdict with no exchange.
    """
    places = torch.arange(2 * _SIZE, device=trainer.args.device).repeat(rows, 1)

    def inputs(first: int) -> Mapping[str, Any]:
        """With `first` as the first document's first token."""
        ids = (places + torch.where(places < _SIZE, first, 3)) % vocabulary
        labels = ids.masked_fill(places <= _SIZE, NO_LOSS)
        packs = {"input_ids": ids, "position_ids": places % _SIZE, "labels": labels}
        return model_inputs(trainer, packs)

    name = type(trainer.model).__name__
    try:
        signature_of(trainer.model).bind(**inputs(3))
    except TypeError as error:
        warn(
            f"{name} cannot be tried on a batch of packs ({error}), so nothing checks that it "
            "keeps their documents apart. Pass check_packs=False to the Trainer if it does."
        )
        return
    with _leaving_no_trace(trainer.model, places.device), trainer.compute_loss_context_manager():
        try:
            leaks = None if _is_sharded(trainer) else _gradient_leaks(trainer.model, inputs(3))
            leaks = _output_leaks(trainer, inputs(3), inputs(4)) if leaks is None else leaks
        except (ValueError, NotImplementedError) as error:  # Hybrids that lack their kernels.
            raise ValueError(
                f"{name} cannot take packs: tried on two packed documents, to see that nothing "
                f"leaks between them, it refused. {error} Install what it needs, or train it on "
                "unpacked examples."
            ) from error
        except Exception as error:
            error.add_note(f"This came as seekloader tried {name} on two packed documents.")
            raise
    if leaks:
        raise ValueError(
            f"{name} leaks between packed documents: tried on two, its output for the second "
            "depends on the first. Its convolutions, recurrent state or attention ignore the "
            "boundaries. Train it on unpacked examples, or with kernels that reset at `seq_idx` or "
            "`cu_seq_lens_q`. To accept the leak, pass check_packs=False to the Trainer."
        )


def _gradient_leaks(model: Any, inputs: Mapping[str, Any]) -> bool | None:
    """Whether a gradient flows back to the first document. None if there is no gradient to ask.

    Where nothing leaks it is zero, whereas outputs move with rounding and the load of experts.
    """
    embedded: list[Tensor] = []

    def cut_off(module: Any, arguments: Any, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    try:
        with model.get_input_embeddings().register_forward_hook(cut_off), torch.enable_grad():
            scores = _second_scores(model(**inputs))
            gradients = torch.autograd.grad(scores.square().sum(), embedded)
    except (AttributeError, RuntimeError, ValueError):  # If it is the model's, it will come again.
        return None
    if any(each.shape[:2] != inputs["input_ids"].shape for each in gradients):
        return None
    sizes = torch.cat([each.float().abs().flatten(2) for each in gradients], 2)
    if not (sizes.isfinite().all() and sizes.any()):
        return None
    return bool(sizes[:, :_SIZE].max() > _ROUNDING * sizes.max())


def _output_leaks(trainer: Any, *batches: Mapping[str, Any]) -> bool:
    """Whether the second document's output moves with the first, by more than rounding could."""
    args = trainer.args
    model = trainer.model_wrapped if _is_sharded(trainer) else trainer.model
    with torch.no_grad():
        one, other = (_second_scores(model(**batch)) for batch in batches)
    narrow = any(p.is_floating_point() and p.element_size() < 4 for p in model.parameters())
    tolerance = 0.05 if narrow or args.bf16 or args.fp16 or args.tf32 else 1e-4
    scale = (one - one.mean()).norm() if one.numel() > 1 else one.norm()
    return bool((one - other).norm() > tolerance * scale)


def _second_scores(output: Any) -> Tensor:
    """The second document's logits, or else the loss, for which only it has labels."""
    if isinstance(output, Mapping):
        parts = [output.get("logits"), *output.values()]
    else:
        parts = list(output) if isinstance(output, list | tuple) else [output]
    tensors = [part for part in parts if isinstance(part, Tensor)]
    by_token = (each for each in tensors if each.dim() == 3 and each.shape[1] >= 2 * _SIZE)
    return next((each[:, -_SIZE:] for each in by_token), tensors[0]).float()


def _is_sharded(trainer: Any) -> bool:
    """Whether a backward pass would run hooks that gather weights and reduce gradients."""
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
        return True
    # Between passes, the outermost module of `fully_shard` may hold whole, plain weights.
    kinds = {type(each): each for each in (trainer.model, *trainer.model.parameters())}
    return any(is_a(each, "DTensor", "FSDPModule") for each in kinds.values())


@contextmanager
def _leaving_no_trace(model: nn.Module, device: torch.device) -> Iterator[None]:
    """In evaluation mode, with each module's mode and the random state put back afterwards."""
    modes = {module: module.training for module in model.modules()}
    python, numpy = random.getstate(), np.random.get_state()
    devices = [] if device.type == "cpu" else [device]
    try:
        for module in modes:
            module.training = False
        with torch.random.fork_rng(devices, device_type=device.type):
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode
        random.setstate(python)
        np.random.set_state(numpy)
