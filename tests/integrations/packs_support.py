"""Tiny causal models, and their loss on documents one by one."""

import inspect
import random
from contextlib import contextmanager
from itertools import pairwise
from unittest import mock

import torch
import transformers
from transformers import modeling_flash_attention_utils as flash
from transformers.integrations import flash_attention

LENGTH, EOS = 24, 1
_SIZE = {"vocab_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": 16}
_GROUPED = {**_SIZE, "num_key_value_heads": 2, "intermediate_size": 16}
_LINEAR = {
    **_GROUPED,
    **dict.fromkeys(("head_dim", "linear_key_head_dim", "linear_value_head_dim"), 8),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
    "layer_types": ["linear_attention", "full_attention"],
}
_EXPERTS = {"num_experts": 4, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
CONFIGS = {
    "llama": ("LlamaConfig", _GROUPED),
    "gpt2": ("GPT2Config", {**_SIZE, "bos_token_id": EOS, "eos_token_id": EOS}),
    "mixtral": ("MixtralConfig", {**_GROUPED, "router_jitter_noise": 0.1}),
    "lfm2": ("Lfm2Config", {**_GROUPED, "layer_types": ["conv", "full_attention"]}),
    "qwen3.5": ("Qwen3_5TextConfig", _LINEAR),
    "qwen3-next": ("Qwen3NextConfig", {**_LINEAR, **_EXPERTS, "num_experts_per_tok": 2}),
    "roberta": ("RobertaConfig", {**_SIZE, "intermediate_size": 16, "is_decoder": True}),
    "bloom": ("BloomConfig", _SIZE),  # It has no use for position_ids.
}


def make_model(name="llama", attention=None, **settings):
    """Its weights are large by default, so that a leak shows in the loss."""
    kind, sizes = CONFIGS[name]
    config = getattr(transformers, kind)(**{"initializer_range": 0.5, **sizes, **settings})
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    if attention is not None:  # Flash attention could not be asked for without its package.
        model.config._attn_implementation_internal = attention
    return model.eval()


def documents():
    draw = random.Random(0)
    for size in (3, 17, 1, 9, 23, 5, 12, 2, 8):
        ids = [draw.randrange(2, 32) for _ in range(size)]
        yield {"input_ids": ids, "completion_mask": [int(i >= size // 3) for i in range(size)]}


def alone(ids, mask):
    ids = torch.tensor([ids])
    return {"input_ids": ids, "labels": ids.masked_fill(torch.tensor([mask]) == 0, -100)}


def singly():
    return [alone([*d["input_ids"], EOS], [*d["completion_mask"], 1]) for d in documents()]


def summed_loss(model, batches):
    with torch.no_grad():
        return float(sum(model(**batch, num_items_in_batch=1).loss for batch in batches))


def mean_loss(model):
    return summed_loss(model, singly()) / sum(
        int((b["labels"][:, 1:] >= 0).sum()) for b in singly()
    )


@contextmanager
def flash_on_the_cpu():
    """transformers' own choice between flash attention's two kernels, which SDPA stands in for."""

    def by_rows(*tensors, **_):
        q, k, v = (each.transpose(1, 2) for each in tensors)
        attended = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return attended.transpose(1, 2).contiguous()

    def by_pieces(q, k, v, cu_seqlens_q, **_):
        pieces = [slice(*edges) for edges in pairwise(cu_seqlens_q.tolist())]
        return torch.cat([by_rows(q[None, p], k[None, p], v[None, p])[0] for p in pieces])

    def no_keywords(**_):
        return {}

    kernels = (by_rows, by_pieces, None, None, None), (no_keywords, None)
    if "flash_kvcache_fn" not in inspect.getsource(flash._flash_attention_forward):  # older ones
        kernels = (by_rows, by_pieces, None, None), no_keywords
    with (
        mock.patch.object(flash, "lazy_import_flash_attention", return_value=kernels),
        mock.patch.object(flash_attention, "get_target_dtype", return_value=None),  # Keep float32.
    ):
        yield
