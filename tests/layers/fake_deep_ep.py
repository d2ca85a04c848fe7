"""Stands in for the package `deep_ep`, so that vLLM's own classes for it can run on one device.

Every rank is given all tokens and keeps those of its own experts, so the ranks' results add up to the whole.
"""

from types import SimpleNamespace

import torch

EventOverlap = SimpleNamespace
_DONE = EventOverlap(event=None)


class Config:
    pass


class Buffer:
    def __init__(self, rank, ranks, experts):
        self._ranks, self._local, self._first = ranks, experts // ranks, experts // ranks * rank

    @staticmethod
    def get_dispatch_config(ranks):
        return Config()

    get_combine_config = get_dispatch_config

    def capture(self):
        return _DONE

    def get_dispatch_layout(self, **_):
        return None, None, None, None, _DONE

    def dispatch(self, x, topk_idx, topk_weights, **_):
        assert topk_idx.dtype == torch.int64
        local = topk_idx - self._first
        local = torch.where((local >= 0) & (local < self._local), local, -1)
        kept = (local >= 0).any(1)
        counts = [int((local == expert).sum()) for expert in range(self._local)]
        return x[kept], local[kept], topk_weights[kept], counts, kept, _DONE

    def combine(self, x, handle, **_):
        out = x.new_zeros(len(handle), x.shape[1])
        out[handle] = x
        return out, None, _DONE

    def low_latency_dispatch(self, x, ids, most_tokens, experts, use_fp8, **_):
        """Unused rows are NaN, as DeepEP's may be."""
        assert ids.dtype == torch.int64
        assert not use_fp8
        buffers = x.new_full((self._local, most_tokens * self._ranks, x.shape[1]), torch.nan)
        places = [(ids == self._first + expert).nonzero(as_tuple=True) for expert in range(self._local)]
        for buffer, (tokens, _) in zip(buffers, places, strict=True):
            buffer[: len(tokens)] = x[tokens]
        counts = torch.tensor([len(tokens) for tokens, _ in places], dtype=torch.int32, device=x.device)
        return buffers, counts, places, _DONE, lambda: None

    def low_latency_combine(self, buffers, ids, weights, places, out, **_):
        total = torch.zeros_like(out, dtype=torch.float32)
        for buffer, (tokens, choices) in zip(buffers, places, strict=True):
            total.index_add_(0, tokens, buffer[: len(tokens)] * weights[tokens, choices, None])
        return out.copy_(total), _DONE, lambda: None
