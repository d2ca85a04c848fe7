"""What expert load balancing asks of layouts, which depend on the weights' values.

vLLM moves an expert's packed bytes from rank to rank, through one set of buffers for all layers. So a layer needs the
same layout on every rank, and all layers need tensors of the same sizes.
"""

from typing import Any

import torch
from vllm.distributed import get_ep_group

from moe_quant_plugin.layers.features.conform import conform, describe, form_of
from moe_quant_plugin.ops import PackedMatrix

_REMEDY = "turn off --enable-eplb or, if scales do not fit float16, serve with --dtype bfloat16"


def _from_every_rank(value: Any) -> list[Any]:
    group = get_ep_group()
    values = [None] * group.world_size
    torch.distributed.all_gather_object(values, value, group=group.cpu_group)
    return values


class Balancer:
    """One for each model. Every rank must call `agree` for the same matrices, in the same order."""

    def __init__(self) -> None:
        self._first: dict[str, tuple[str, str, dict[str, int]]] = {}

    def agree(self, layer: str, prefix: str, packed: PackedMatrix) -> PackedMatrix:
        """The matrix in a layout that all ranks have. If there is none, all ranks raise."""
        layouts = _from_every_rank(packed.layout)
        packed = conform(packed, layouts, "load balancing may bring it experts that cannot take FP8 ones")
        forms = _from_every_rank((form_of(packed), describe(packed)))
        for rank, (form, words) in enumerate(forms):
            if form != forms[0][0]:
                raise ValueError(
                    f"load balancing cannot move experts between the packed layouts of rank 0 ({forms[0][1]}) "
                    f"and rank {rank} ({words}); {_REMEDY}"
                )
        sizes = {name: tensor[0].nbytes for name, tensor in packed.tensors().items() if name != "input_scale"}
        first, words, first_sizes = self._first.setdefault(prefix, (layer, describe(packed), sizes))
        if sizes != first_sizes:
            raise ValueError(
                f"load balancing needs experts of one packed size in all layers, and these ({describe(packed)}) "
                f"differ from those of {first} ({words}); {_REMEDY}"
            )
        return packed
