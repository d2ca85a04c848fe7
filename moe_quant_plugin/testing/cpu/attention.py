"""Paged causal attention in float32, under the names and signatures of vLLM's compiled CPU ops."""

import torch
from torch import Tensor

__all__ = [
    "cpu_attention_with_kv_cache",
    "cpu_attn_get_scheduler_metadata",
    "cpu_attn_reshape_and_cache",
    "mla_decode_kvcache_cpu",
]

# What the bytes of an 8-bit cache mean; the other caches have the model's dtype.
CACHE_DTYPES = {
    "auto": None,
    "bfloat16": None,
    "float16": None,
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}


def cpu_attn_get_scheduler_metadata(**_: object) -> None:
    """Requests are taken one after another, so there is nothing to plan."""


def cpu_attn_reshape_and_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    places: Tensor,
    isa: str,
    k_scale: float,
    v_scale: float,
    kv_cache_dtype: str,
) -> None:
    """Store [tokens, heads, size] in caches of [blocks, heads, tokens a block, size]. Negative places are padding."""
    (tokens,) = (places >= 0).nonzero(as_tuple=True)
    block = key_cache.shape[2]
    for new, cache, scale in ((key[tokens], key_cache, k_scale), (value[tokens], value_cache, v_scale)):
        if dtype := CACHE_DTYPES[kv_cache_dtype]:
            largest = torch.finfo(dtype).max
            new = (new.float() / scale).clamp(-largest, largest).to(dtype).view(cache.dtype)
        cache[places[tokens] // block, :, places[tokens] % block] = new


def cpu_attention_with_kv_cache(
    *,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    output: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    scale: float,
    causal: bool,
    alibi_slopes: Tensor | None,
    sliding_window: int,
    block_table: Tensor,
    softcap: float,
    s_aux: Tensor | None,
    k_scale: float,
    v_scale: float,
    kv_cache_dtype: str,
    **_: object,
) -> None:
    """`s_aux` holds each head's sink: a score that takes part in the softmax and has no value."""
    if not causal or alibi_slopes is not None or softcap:
        raise NotImplementedError("the CPU engine has only causal attention, without ALiBi or a soft cap; use a GPU")

    def read(cache: Tensor, cache_scale: float, blocks: Tensor, length: int) -> Tensor:
        stored = cache[blocks[: -(-length // cache.shape[2])]].transpose(0, 1).flatten(1, 2)[:, :length]
        dtype = CACHE_DTYPES[kv_cache_dtype]
        values = stored.view(dtype).float() * cache_scale if dtype else stored.float()
        return values.repeat_interleave(query.shape[1] // len(values), 0)

    offsets = query_start_loc.tolist()
    for first, stop, length, blocks in zip(offsets, offsets[1:], seq_lens.tolist(), block_table, strict=False):
        keys, values = read(key_cache, k_scale, blocks, length), read(value_cache, v_scale, blocks, length)
        scores = query[first:stop].transpose(0, 1).float() @ keys.mT * scale
        age = torch.arange(length - (stop - first), length)[:, None] - torch.arange(length)
        scores.masked_fill_((age < 0) | (age >= (sliding_window if sliding_window > 0 else length)), -torch.inf)
        total = scores.logsumexp(-1, keepdim=True)
        if s_aux is not None:
            total = total.logaddexp(s_aux.float()[:, None, None])
        output[first:stop] = ((scores - total).exp() @ values).transpose(0, 1)


def mla_decode_kvcache_cpu(
    out: Tensor, query: Tensor, cache: Tensor, scale: float, block_table: Tensor, lengths: Tensor
) -> None:
    """All heads share one latent a token, which is the key; its leading part is also the value."""
    for row, length in enumerate(lengths.tolist()):
        latents = cache[block_table[row]].flatten(0, -2)[:length].float()
        out[row] = (query[row].float() @ latents.T * scale).softmax(-1) @ latents[:, : out.shape[-1]]
