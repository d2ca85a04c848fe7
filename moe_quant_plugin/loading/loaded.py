"""One rank's slice of a matrix as vLLM's loaders leave it, proved complete and read in canonical form.

Models fill parameters in many ways: through their loaders, through loaders of their own, or directly. So we do not
watch the writes. We fill each tensor with a marker beforehand, and afterwards look for rows that still hold it.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from moe_quant_plugin.formats.layout import ceil_div
from moe_quant_plugin.formats.quantized import QuantizedMatrix
from moe_quant_plugin.loading.scheme import Scheme, TensorKind
from moe_quant_plugin.loading.staging import separate_halves

# No real row is made of this byte alone. As a scale it is -36, -752.5, -5e20 or 2^98; as 4-bit codes, 1 beside 14.
_MARKER = 0xE1
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MIN_COLUMN = 16  # a shorter column of codes could hold the marker by chance
_BATCHES = 32  # so that the search's temporaries stay a small share of the layer


def _marker(size: int) -> int:
    return int.from_bytes(bytes([_MARKER] * size), signed=True)


def mark(tensor: Tensor, where: Tensor | None = None) -> None:
    """Mark a tensor, or some of its elements, as not loaded."""
    bits, marker = tensor.view(_INTEGERS[tensor.element_size()]), _marker(tensor.element_size())
    if where is None:
        bits.fill_(marker)
    else:
        bits.masked_fill_(where, marker)


def clear(tensor: Tensor) -> None:
    tensor.view(_INTEGERS[tensor.element_size()]).zero_()


def is_marked(tensor: Tensor) -> Tensor:
    return tensor.view(_INTEGERS[tensor.element_size()]) == _marker(tensor.element_size())


@dataclass(frozen=True, kw_only=True)
class LoadedShape:
    """How a slice lies in vLLM's parameters: E matrices, each a stack of parts such as gate and up, or q, k and v.

    Attributes:
        parts: The rows that the parameters have for each part.
        columns: Their columns.
        used_parts: The first so many rows of each part hold weights. The rest is padding, which no loader fills.
        used_columns: Likewise.
        transposed: The kinds of tensors that vLLM transposes as it loads them.
        interleaved: Gate and up rows alternate.
    """

    scheme: Scheme
    experts: int
    parts: Sequence[int]
    columns: int
    used_parts: Sequence[int]
    used_columns: int
    transposed: frozenset[TensorKind] = frozenset()
    interleaved: bool = False

    def _is_scalar(self, kind: TensorKind) -> bool:
        return kind is TensorKind.GLOBAL_SCALE or (kind is TensorKind.SCALES and self.scheme.block_rows is None)

    def _shape(self, kind: TensorKind, rows: int, columns: int) -> tuple[int, ...]:
        """`Scheme.shape`, with rows first."""
        shape = self.scheme.shape(kind, rows, columns)
        return shape[::-1] if self.scheme.is_transposed else shape

    def _has_rows_last(self, kind: TensorKind) -> bool:
        return self.scheme.is_transposed != (kind in self.transposed)

    def fits(self, kind: TensorKind, tensor: Tensor) -> bool:
        """Whether a parameter, with experts first, has the shape of this kind of tensor."""
        if self._is_scalar(kind):
            return tensor.numel() == self.experts * len(self.parts)
        shape = self._shape(kind, sum(self.parts), self.columns)[:: -1 if self._has_rows_last(kind) else 1]
        return [size for size in tensor.shape if size != 1] == [size for size in (self.experts, *shape) if size != 1]

    def pieces(self, kind: TensorKind, tensor: Tensor) -> list[Tensor]:
        """Views of what loaders fill of each part, as [E, rows or blocks of them, words or groups]."""
        if self._is_scalar(kind):
            scalars = tensor.view(self.experts, -1, 1).split(1, dim=1)
            return [scalar[:, : min(rows, 1)] for scalar, rows in zip(scalars, self.used_parts, strict=True)]
        shape = self._shape(kind, sum(self.parts), self.columns)
        stack = tensor.view(-1, *shape[::-1]).mT if self._has_rows_last(kind) else tensor.view(-1, *shape)
        pieces = []
        for start, rows in zip(itertools.accumulate(self.parts, initial=0), self.used_parts, strict=False):
            first, (height, width) = self._shape(kind, start, 1)[0], self._shape(kind, rows, self.used_columns)
            pieces.append(stack[:, first : first + height, :width])
        return pieces

    def unloaded(self, kind: TensorKind, tensor: Tensor) -> Iterator[tuple[int, int]]:
        """The expert and part of each piece that has a row or a column of markers."""
        for part, piece in enumerate(self.pieces(kind, tensor)):
            found = []
            for batch in piece.split(ceil_div(self.experts, _BATCHES)) if piece.numel() else ():
                marked = is_marked(batch)
                has_column = marked.all(dim=1).any(dim=1) & (batch.shape[1] >= _MIN_COLUMN)
                found.append(marked.all(dim=2).any(dim=1) | has_column)
            if found:
                yield from ((expert, part) for expert in torch.cat(found).nonzero().flatten().tolist())

    def as_stored(self, piece: Tensor) -> Tensor:
        """One expert's piece in the orientation that the scheme reads."""
        return piece.T if self.scheme.is_transposed else piece

    def read(self, tensors: dict[TensorKind, Tensor], experts: slice) -> QuantizedMatrix:
        """Some of the experts, copied, so that packing may overwrite the tensors."""
        scheme, columns = self.scheme, self.used_columns

        def gather(kind: TensorKind) -> Tensor | None:
            if kind not in tensors:
                return None
            parts = [
                torch.stack([self._read_piece(kind, self.as_stored(one), rows) for one in piece[experts]])
                for piece, rows in zip(self.pieces(kind, tensors[kind]), self.used_parts, strict=True)
                if rows
            ]
            by_row = torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]
            return separate_halves(by_row) if self.interleaved else by_row

        codes, scales = gather(TensorKind.CODES), gather(TensorKind.SCALES)
        assert codes is not None and scales is not None
        factors = gather(TensorKind.GLOBAL_SCALE)
        return QuantizedMatrix(
            weight_type=scheme.weight_type,
            columns=columns,
            codes=codes,
            scales=scales.view(torch.float8_e4m3fn) if scheme.global_scale else scales,
            group_size=scheme.group_size,
            zeros=None if scheme.symmetric else gather(TensorKind.ZEROS),
            row_scales=None if factors is None else factors[..., 0],
        )

    def _read_piece(self, kind: TensorKind, stored: Tensor, rows: int) -> Tensor:
        """In canonical form, with an entry for each row."""
        scheme = self.scheme
        if kind is TensorKind.CODES:
            return scheme.read_codes(stored, slice(0, rows), slice(0, self.used_columns), stored.device)
        if kind is TensorKind.ZEROS:
            return scheme.read_zeros(stored)[:rows]
        if kind is TensorKind.GLOBAL_SCALE:
            return scheme.read_global_scale(stored).expand(rows, -1)
        scales = scheme.read_scales(stored)
        if scheme.global_scale:
            return scales.view(torch.uint8)  # not every version of torch stacks E4M3
        return scales if scheme.block_rows == 1 else scales.repeat_interleave(scheme.block_rows or rows, 0)[:rows]
