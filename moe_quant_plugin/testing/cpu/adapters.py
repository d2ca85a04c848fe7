"""vLLM's LoRA arithmetic for CPUs, with the products for experts that it has only in Triton."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU


def _product(x: Tensor, a: Tensor, b: Tensor, adapters: Tensor, experts: Tensor) -> Tensor:
    """Each row of x through its own adapter and expert. Where either is -1, the result is zero."""
    low = torch.einsum("sk,srk->sr", x.float(), a[adapters, experts].float())
    result = torch.einsum("sr,snr->sn", low, b[adapters, experts].float())
    return torch.where(((adapters >= 0) & (experts >= 0))[:, None], result, 0)


class TorchPunica(PunicaWrapperCPU):
    @property
    def token_mapping_meta(self) -> SimpleNamespace:
        mapping = self.token_lora_indices
        return SimpleNamespace(token_lora_mapping=mapping, no_lora_flag_cpu=(mapping < 0).all())

    def add_lora_w13(  # type: ignore[override]
        self,
        y: Tensor,
        x: Tensor,
        a: tuple[Tensor, ...],
        b: tuple[Tensor, ...],
        ids: Tensor,
        weights: Tensor,
        expert_map: Tensor | None,
        *_: Any,
        token_lora_mapping: Tensor | None,
        **__: Any,
    ) -> tuple[None, Tensor, None, Tensor]:
        """Returns what `add_lora_w2` is then given: each slot's expert and adapter."""
        if a[0].shape[2] != b[0].shape[3]:
            raise NotImplementedError("the CPU engine has no --fully-sharded-loras for experts; use a GPU")
        top_k, experts = ids.shape[1], ids.flatten().long()
        experts = experts if expert_map is None else torch.where(experts < 0, -1, expert_map[experts])
        mapping = self.token_lora_indices if token_lora_mapping is None else token_lora_mapping
        adapters, rows = mapping[: len(x)].repeat_interleave(top_k), x.repeat_interleave(top_k, 0)
        y += torch.cat([_product(rows, *pair, adapters, experts) for pair in zip(a, b, strict=True)], 1)
        return None, experts, None, adapters

    def add_lora_w2(  # type: ignore[override]
        self, y: Tensor, x: Tensor, a: tuple[Tensor], b: tuple[Tensor], weights: Tensor, *order: Any, **_: Any
    ) -> None:
        y += _product(x, a[0], b[0], order[3], order[1]).view(y.shape) * weights[..., None]
