"""vLLM's CPU communicator, with the collectives of uneven sizes that data parallelism needs."""

import torch
from torch import Tensor
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator


class TorchCommunicator(CpuCommunicator):
    def all_gatherv(self, input_: Tensor | list[Tensor], dim: int = 0, sizes: list[int] | None = None) -> object:  # type: ignore[override]
        if isinstance(input_, list):
            return [self.all_gatherv(tensor, dim) for tensor in input_]
        parts = [input_] * self.world_size
        torch.distributed.all_gather_object(parts, input_.clone(), group=self.cpu_group)
        return torch.cat(parts, dim)

    def reduce_scatterv(self, input_: Tensor, dim: int = -1, sizes: list[int] | None = None) -> Tensor:
        total = input_.to(torch.float32, copy=True)
        torch.distributed.all_reduce(total, group=self.cpu_group)
        parts = total.split(sizes, dim) if sizes else total.chunk(self.world_size, dim)
        return parts[self.rank_in_group].to(input_.dtype)
