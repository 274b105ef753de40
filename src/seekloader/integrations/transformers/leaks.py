"""Trying a model on two tiny packed documents, to see that it keeps them apart."""

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from seekloader.errors import warn
from seekloader.integrations.transformers.packs import model_inputs, signature_of
from seekloader.objects.recognise import is_a
from seekloader.packing.batches import NO_LOSS

_SIZE = 4  # tokens in each
_ROUNDING = 1e-6  # of a gradient, beside the largest


def refuse_leaks(trainer: Any, known: Tensor, rows: int) -> None:
    """Raise if the second document of a pack depends on the first, in a batch of `rows` packs.

    The model takes the `known` tokens, on their device. Ranks have the same weights, so they reach
    the same verdict with no exchange.
    """
    places = torch.arange(2 * _SIZE, device=known.device).repeat(rows, 1)
    vocabulary = max(int(known.max()) + 1, 2)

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
    with _leaving_no_trace(trainer.model, known.device), trainer.compute_loss_context_manager():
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
    by_rank = any(is_a(each, "DTensor") for each in trainer.model.parameters())
    return bool(by_rank or trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled)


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
