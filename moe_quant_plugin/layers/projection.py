"""The first or second matrix of every local expert, with its bias, while they load."""

import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from moe_quant_plugin.layers import compat
from moe_quant_plugin.layers.features.reloading import ReloadCounter
from moe_quant_plugin.layers.own_loader import StagedMatrix
from moe_quant_plugin.layers.parameters import add_parameter, remove_parameter
from moe_quant_plugin.layers.takeover import TakenMatrix
from moe_quant_plugin.loading.errors import NOT_LOADED, NOT_UNDERSTOOD
from moe_quant_plugin.loading.headers import PLAIN_DTYPES, Header
from moe_quant_plugin.loading.scheme import TensorKind
from moe_quant_plugin.loading.slices import Span
from moe_quant_plugin.loading.staging import separate_halves
from moe_quant_plugin.plain_text import naming

_PARTS = {"w1": 0, "w3": 1, "w2": 0, "gpt_oss_w13": 0, "gpt_oss_w2": 0, None: 0}


class Projection:
    """What both loaders share: which calls concern this rank, the count for reloads, and the bias.

    Attributes:
        names: The parts' names on disk.
    """

    matrix: TakenMatrix | StagedMatrix

    def __init__(
        self, layer: str, counter: ReloadCounter, names: list[str], rows: Span, columns: Span, *, gpt_oss: bool
    ) -> None:
        """`rows` and `columns` are this rank's of each part's stored tensor."""
        self.names, self._layer, self._counter = names, layer, counter
        self._rows, self._columns, self._gpt_oss = rows, columns, gpt_oss
        self._biases: set[tuple[int, int]] = set()

    @property
    def _bias(self) -> str:
        return f"{self.matrix.prefix}bias"

    @property
    def _is_idle(self) -> bool:
        """Whether this rank has no share, and computes zeros."""
        return not (self._rows.length and self._columns.length)

    def take_over(self, layer: Any, matrix: TakenMatrix) -> None:
        """Load by vLLM's method, which has created its parameters."""
        self.matrix, matrix.is_idle = matrix, self._is_idle
        matrix.adopt(layer, partial(self._loader, layer))
        self._add_bias(layer, sum(matrix.shape.used_parts))

    def stage(self, layer: Any, matrix: StagedMatrix) -> None:
        """Load by our own loader."""
        self.matrix, matrix.filled_parts = matrix, range(0 if self._is_idle else len(self.names))
        matrix.register(layer, partial(self._loader, layer), {})
        self._add_bias(layer, matrix.staging.rows)

    def _add_bias(self, layer: Any, rows: int) -> None:
        """The bias is always ours to load. vLLM would skip one that the architecture lacks, or round it to BF16."""
        moe, pieces = layer.moe_config, layer.global_num_experts * len(self.names)
        data = torch.zeros((moe.num_local_experts, rows) if moe.has_bias else (1,), dtype=layer.params_dtype)
        add_parameter(layer, self._bias, data, weight_loader=self._loader(layer, self._bias))
        self._counter.add(self._bias, pieces, moe.has_bias)
        for name in self.matrix.kinds:
            self._counter.add(name, pieces, self.matrix.is_expected(name))

    def _loader(self, layer: Any, name: str) -> Callable:
        # vLLM keeps loaders in a table for reloads, where they must not keep the layer alive.
        projection, owner = weakref.proxy(self), weakref.ref(layer)

        def load(
            param: Tensor,
            loaded_weight: Tensor,
            weight_name: str,
            shard_id: str | None,
            expert_id: int | None,
            return_success: bool = False,
        ) -> bool | None:
            calls = projection._split(owner(), name, loaded_weight, shard_id, expert_id)
            are_local = [projection._load(owner(), name, param, *call) for call in calls]
            return any(are_local) if return_success else None

        vars(load).update(supports_moe_loading=True, is_counted=True)
        return load

    def _split(
        self, layer: Any, name: str, tensor: Tensor, shard: str | None, expert: int | None
    ) -> Iterator[tuple[Tensor, str | None, int | None]]:
        """A call of a loader as calls for one expert's part each, with global experts.

        Llama 4 passes stacks of all experts, or of this rank's, and the scales of gate and up as one. gpt-oss passes
        this rank's slice of this rank's experts, with no expert at all, which only vLLM's loader takes.
        """
        if expert is None or tensor.dim() != 3 or self._gpt_oss:
            yield tensor, shard, expert
            return
        experts = range(layer.global_num_experts)
        if len(tensor) != len(experts):
            experts = [one for one in experts if compat.local_expert(layer, one) >= 0]  # type: ignore[assignment]
        if len(tensor) != len(experts):
            raise ValueError(f"{self._layer}: {name} has {len(tensor)} experts, not {len(experts)}; {NOT_UNDERSTOOD}")
        is_joint = shard == "w1" and len(self.names) == 2 and tensor.shape[1] == 2 * self._rows.total
        is_joint &= self.matrix.kinds.get(name) is TensorKind.SCALES
        for one, matrix in zip(experts, tensor, strict=True):
            for half, part in zip(matrix.chunk(2), ("w1", "w3"), strict=True) if is_joint else [(matrix, shard)]:
                yield half, part, one

    def _load(
        self, layer: Any, name: str, param: Tensor, tensor: Tensor, shard: str | None, expert: int | None
    ) -> bool:
        """Whether the expert is this rank's."""
        matrix, kind, part = self.matrix, self.matrix.kinds.get(name), _PARTS[shard]
        local = 0 if expert is None else compat.local_expert(layer, expert)
        pieces = [(one, part) for one in (range(layer.global_num_experts) if expert is None else [expert])]
        if not self._counter.note(layer, name, param, pieces) or (local < 0 and kind is not TensorKind.INPUT_SCALE):
            return local >= 0
        with naming(f"{self._layer}.{'*' if expert is None else expert}.{self.names[part]}"):
            matrix.open(layer)
            if kind is TensorKind.INPUT_SCALE:
                matrix.load_input_scale(tensor)  # other ranks' too, so that all ranks quantize alike
            elif name == self._bias:
                self._load_bias(layer, tensor, None if expert is None else local, part)
            elif kind and not self._is_idle:
                self._load_matrix(layer, name, tensor, shard, expert)
        return local >= 0

    def _load_matrix(self, layer: Any, name: str, tensor: Tensor, shard: str | None, expert: int | None) -> None:
        matrix = self.matrix
        if matrix.kinds[name] is TensorKind.CODES and expert is not None:
            tensor = tensor.flatten(1) if tensor.dim() == 3 else tensor  # gpt-oss gives each block of codes an axis
            # vLLM would take what it can of a tensor of another size.
            header = Header(tensor.dtype, tuple(tensor.shape))
            if fault := matrix.scheme.misfit(TensorKind.CODES, header, self._rows.total, self._columns.total):
                raise ValueError(f"{fault}; {NOT_UNDERSTOOD}")
        if isinstance(matrix, TakenMatrix):
            matrix.load(layer, name, tensor, f"{self._layer}.{matrix.vllm_name(name)}", shard, expert)
        elif expert is None:
            raise ValueError(f"moe_quant cannot load this model's stacked {matrix.scheme}; serve it without moe_quant")
        else:
            matrix.load(name, tensor, compat.local_expert(layer, expert), _PARTS[shard], self._rows)

    def _load_bias(self, layer: Any, tensor: Tensor, expert: int | None, part: int) -> None:
        """Without an expert, the tensor has this rank's rows of all its experts."""
        if not layer.moe_config.has_bias:
            if tensor.any():  # some GPTQ tools write biases of zeros
                raise ValueError("the checkpoint has a bias, which this architecture lacks; check config.json")
            return
        bias, rows = getattr(layer, self._bias).data, self._rows
        experts = range(len(bias)) if expert is None else range(expert, expert + 1)
        shape = (len(bias), rows.length) if expert is None else (rows.total,)
        if tensor.shape != shape or tensor.dtype not in PLAIN_DTYPES:
            raise ValueError(f"bias is {tensor.dtype} {list(tensor.shape)}, not {list(shape)}; {NOT_UNDERSTOOD}")
        place = bias[experts.start : experts.stop, part * rows.length :][:, : rows.length]
        place.copy_(tensor if expert is None else tensor[rows.indices])
        self._biases.update((one, part) for one in experts)

    def check_complete(self, layer: Any) -> None:
        missing, moe = self.matrix.missing(layer), layer.moe_config
        if moe.has_bias:
            wanted = ((expert, part) for expert in range(moe.num_local_experts) for part in range(len(self.names)))
            missing += [("bias", *key) for key in wanted if key not in self._biases]
        for suffix, local, part in missing:
            expert = local if layer.expert_map is None else layer.expert_map.tolist().index(local)
            raise ValueError(f"{self._layer}.{expert}.{self.names[part]}.{suffix} is missing; {NOT_LOADED}")

    def finish_bias(self, layer: Any, *, interleaved: bool) -> None:
        self._biases = set()
        if not layer.moe_config.has_bias:
            remove_parameter(layer, self._bias)
        elif interleaved:
            bias = getattr(layer, self._bias).data
            bias.copy_(separate_halves(bias).clone())
