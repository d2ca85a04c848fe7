"""One rank's slice of a matrix while our own loader fills it: checked, cut and made canonical tensor by tensor."""

import itertools
import math
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from moe_quant_plugin import ops
from moe_quant_plugin.formats.layout import ceil_div
from moe_quant_plugin.formats.limits import check_matrix
from moe_quant_plugin.formats.options import Options
from moe_quant_plugin.formats.quantized import QuantizedMatrix, join_codes, split_codes
from moe_quant_plugin.loading.errors import DAMAGED, NOT_UNDERSTOOD
from moe_quant_plugin.loading.headers import Header
from moe_quant_plugin.loading.scheme import Scheme, TensorKind
from moe_quant_plugin.loading.slices import Span


class Staging:
    """E matrices, each a stack of parts such as gate and up, or q, k and v. Rows that nothing fills are zero.

    Attributes:
        tensors: About as large as in the checkpoint, with experts first. Codes lie in a storage of the packed size,
            so that they can be packed in place.
        notes: What the summary should say of the stored tensors.
    """

    def __init__(
        self,
        scheme: Scheme,
        experts: int,
        parts: Sequence[int],
        columns: Span,
        dtype: torch.dtype,
        *,
        first_row: int = 0,
        gated: bool = False,
        interleaved: bool = False,
    ) -> None:
        """`parts` gives the rows of each, and `interleaved` says that gate and up rows alternate.

        In its stored tensor, a part starts at `first_row` or after a whole number of slices like these.
        """
        self.scheme, self.experts, self.columns, self.dtype = scheme, experts, columns, dtype
        self.gated, self.interleaved = gated, interleaved
        self.rows = sum(parts)
        check_matrix(experts, self.rows, columns.length)
        self._part_starts = [0, *itertools.accumulate(parts)]
        self._loaded: set[tuple[TensorKind, int, int]] = set()
        self.notes: set[str] = set()
        # Scales are kept once for each step of rows. No step straddles two parts, or two stored blocks.
        self._steps = {
            TensorKind.SCALES: math.gcd(scheme.block_rows or 0, first_row, *parts),
            TensorKind.GLOBAL_SCALE: math.gcd(*parts),
        }
        self._groups = slice(0, scheme.groups(columns.total)) if scheme.reordered else self._groups_in_order(columns)
        self.tensors = self._allocate(len(parts))
        self.device = self.tensors[TensorKind.CODES].device

    def _groups_in_order(self, columns: Span) -> slice:
        return slice(
            columns.start // (self.scheme.group_size or columns.total), self.scheme.groups(columns.indices.stop)
        )

    def _index_in_order(self, device: torch.device) -> Tensor:
        columns = torch.arange(self.columns.start, self.columns.indices.stop, dtype=torch.int32, device=device)
        return columns // (self.scheme.group_size or self.columns.total)

    @property
    def _group_offset(self) -> int:
        return self.columns.start % (self.scheme.group_size or 1)

    def _allocate(self, parts: int) -> dict[TensorKind, Tensor]:
        scheme, experts, rows, columns = self.scheme, self.experts, self.rows, self.columns.length
        weight_type, groups = scheme.weight_type, self._groups.stop - self._groups.start
        size = ops.code_bytes(weight_type, rows, columns, group_size=scheme.group_size, group_offset=self._group_offset)
        storage = torch.zeros(experts * size, dtype=torch.uint8)
        codes = storage[: experts * rows * ceil_div(columns * weight_type.bits, 8)].view(experts, rows, -1)
        scale_dtype = (scheme.scale_dtype or self.dtype) if weight_type.is_integer else weight_type.scale_dtypes[-1]
        tensors = {
            TensorKind.CODES: codes.view(torch.float8_e4m3fn) if weight_type.is_e4m3 else codes,
            TensorKind.SCALES: torch.zeros(experts, rows // self._steps[TensorKind.SCALES], groups, dtype=scale_dtype),
        }
        if not scheme.symmetric:
            tensors[TensorKind.ZEROS] = torch.zeros(
                experts, rows, ceil_div(groups * weight_type.bits, 8), dtype=torch.uint8
            )
        if scheme.global_scale:
            tensors[TensorKind.GLOBAL_SCALE] = torch.zeros(
                experts, rows // self._steps[TensorKind.GLOBAL_SCALE], dtype=torch.float32
            )
        if scheme.group_index:
            # A dummy load leaves this as it is, so it starts in the kind of order that the real one has.
            index = self._index_in_order(codes.device)
            if scheme.reordered:
                index = torch.arange(columns, dtype=torch.int32) % groups
            tensors[TensorKind.GROUP_INDEX] = index.repeat(experts, parts, 1)
        return tensors

    def load(self, kind: TensorKind, tensor: Tensor, expert: int, part: int, rows: Span) -> None:
        """Take a part from a stored tensor."""
        scheme, columns = self.scheme, self.columns
        if fault := scheme.misfit(kind, Header(tensor.dtype, tuple(tensor.shape)), rows.total, columns.total):
            raise ValueError(f"{fault}; {NOT_UNDERSTOOD}")
        self._loaded.add((kind, expert, part))
        if not rows.length:
            return
        tensor = tensor.reshape(scheme.shape(kind, rows.total, columns.total))
        groups, first, device = self._groups, self._part_starts[part], self.device
        if kind is TensorKind.GROUP_INDEX:
            if int(tensor.min()) < 0 or int(tensor.max()) >= scheme.groups(columns.total):
                raise ValueError(f"{scheme.group_index} names a group that has no scale; {DAMAGED}")
            self.tensors[kind][expert, part].copy_(tensor[columns.indices])
        elif kind is TensorKind.CODES:
            codes = scheme.read_codes(tensor, rows.indices, columns.indices, device)
            self.tensors[kind][expert, first : first + rows.length].view(torch.uint8).copy_(codes)
        elif kind is TensorKind.ZEROS and scheme.symmetric:
            self.notes.update(filter(None, [scheme.check_symmetry(tensor, rows.total)]))
        elif kind is TensorKind.ZEROS:
            zeros = scheme.read_zeros(tensor.to(device))[rows.indices, groups]
            self.tensors[kind][expert, first : first + rows.length].copy_(join_codes(zeros, scheme.weight_type.bits))
        elif kind is TensorKind.SCALES:
            self._store_scales(kind, scheme.read_scales(tensor)[:, groups], scheme.block_rows, expert, first, rows)
        else:
            self._store_scales(kind, scheme.read_global_scale(tensor)[None], None, expert, first, rows)

    def _store_scales(
        self, kind: TensorKind, values: Tensor, block: int | None, expert: int, first: int, rows: Span
    ) -> None:
        """`values` has an entry for each `block` stored rows, and the staged tensor one for each `step` of ours."""
        step, staged = self._steps[kind], self.tensors[kind]
        if block and rows.start % step:
            raise ValueError(f"{self.scheme.scales} cannot be cut at row {rows.start}; use another parallel size")
        if values.dtype != staged.dtype and staged.dtype != torch.float32:
            staged = self.tensors[kind] = staged.float()  # holds any mixture of scale dtypes exactly
        count = ceil_div(rows.length, step)
        if block == step:
            values = values[rows.start // step :][:count]
        elif block:
            values = values[torch.arange(rows.start, rows.indices.stop, step, device=values.device) // block]
        staged[expert, first // step :][:count].copy_(values)

    def missing(self, parts: Collection[int]) -> list[tuple[str, int, int]]:
        """The suffix, expert and part of each tensor that never came."""
        suffixes = self.scheme.suffixes
        if not self.scheme.reordered:  # vLLM drops it when some layers are its own
            suffixes.pop(TensorKind.GROUP_INDEX, None)
        wanted = itertools.product(suffixes, range(self.experts), parts)
        return [
            (suffixes[kind], expert, part) for kind, expert, part in wanted if (kind, expert, part) not in self._loaded
        ]

    def settle_order(self) -> None:
        """Drop a group index that is in order. Otherwise check that one order serves all parts."""
        index = self.tensors.get(TensorKind.GROUP_INDEX)
        if index is None:
            return
        name = self.scheme.group_index
        if bool((index == self._index_in_order(index.device)).all()):
            del self.tensors[TensorKind.GROUP_INDEX]
        elif not bool((index == index[:, :1]).all()):
            raise ValueError(f"{name} differs between parts that share an input; quantize them in one order")
        elif int(index.min()) < self._groups.start or int(index.max()) >= self._groups.stop:
            raise denied_order(self.scheme)

    def _by_row(self, values: Tensor) -> Tensor:
        """Values [E, rows / step, ...] with an entry for each row, gate rows before up rows."""
        if (step := self.rows // values.shape[1]) > 1:
            values = values.repeat_interleave(step, 1)
        return separate_halves(values) if self.interleaved else values

    def read(self, experts: slice) -> QuantizedMatrix:
        scheme, staged = self.scheme, {kind: tensor[experts] for kind, tensor in self.tensors.items()}
        index, zeros, factors = (
            staged.get(TensorKind.GROUP_INDEX),
            staged.get(TensorKind.ZEROS),
            staged.get(TensorKind.GLOBAL_SCALE),
        )
        used = self._groups if index is not None else self._groups_in_order(self.columns)
        groups = slice(used.start - self._groups.start, used.stop - self._groups.start)
        return QuantizedMatrix(
            weight_type=scheme.weight_type,
            columns=self.columns.length,
            codes=self._by_row(staged[TensorKind.CODES].view(torch.uint8)),
            scales=self._by_row(staged[TensorKind.SCALES][..., groups]),
            group_size=scheme.group_size,
            group_offset=self._group_offset if index is None else 0,
            group_index=None if index is None else index[:, 0] - self._groups.start,
            zeros=None if zeros is None else self._by_row(split_codes(zeros, scheme.weight_type.bits)[..., groups]),
            row_scales=None if factors is None else self._by_row(factors),
        )

    def pack(self, options: Options) -> ops.PackedMatrix:
        """Pack in place, and let go of the staged tensors."""
        self.settle_order()
        packed = ops.pack_experts(
            self.read,
            self.experts,
            self.dtype,
            gated=self.gated,
            reuse_codes=self.tensors[TensorKind.CODES],
            reuse_scales=self.tensors[TensorKind.SCALES],
            **vars(options),
        )
        self.tensors, self._loaded = {}, set()
        return packed


def denied_order(scheme: Scheme) -> ValueError:
    return ValueError(
        f'{scheme.group_index} is in activation order, which the config denies; set "desc_act" to true there'
    )


def separate_halves(values: Tensor) -> Tensor:
    """[E, rows, ...] with the even rows before the odd ones."""
    return values.unflatten(1, (-1, 2)).transpose(1, 2).flatten(1, 2)
