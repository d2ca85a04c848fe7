"""One rank's 16-bit matrices, quantized a few rows at a time into the staging that our own loader also fills."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from moe_quant_plugin.formats.layout import round_up
from moe_quant_plugin.layers.online.forms import Form
from moe_quant_plugin.loading.headers import Header
from moe_quant_plugin.loading.scheme import TensorKind
from moe_quant_plugin.loading.slices import Span
from moe_quant_plugin.loading.staging import Staging
from moe_quant_plugin.settings import NAME

_BLOCK_ROWS = 128  # the most rows that share a group scale, so a chunk is a multiple of this
_CHUNK_WEIGHTS = 2**24  # a quantizer makes several float32 copies of what it is given
_WORD_COLUMNS = 8  # integer codes come in 32-bit words
_SAMPLE_ROWS = 64
# Beside a scale that larger rows have set, a row of small weights falls among the subnormal codes.
_SUBNORMAL_SHARE = 2**-10
_SMALLEST_STEP = 1e-4  # the quantizers keep scales from underflowing, which coarsens weights below about this
_REMEDY = f"serve without --quantization {NAME}, and report this"


def quantize(
    form: Form, weights: Tensor, amax: Tensor, rows: Sequence[range], columns: int, *, gated: bool, interleaved: bool
) -> Staging:
    """Quantize the first `columns` of some `rows` of weights [E, N, K]. No block of scales straddles two ranges.

    `amax` is float32 [E, N]: for each row, what `Form.quantize` wants to know about it.
    """
    scheme = form.scheme
    # A slice may end inside a group or a word. Zeros change no scale, and are dropped again.
    used = Span(0, columns, round_up(columns, math.lcm(scheme.group_size or 1, _WORD_COLUMNS)))
    step = round_up(max(1, _CHUNK_WEIGHTS // used.total), _BLOCK_ROWS)
    chunks = [slice(first, min(first + step, part.stop)) for part in rows for first in part[::step]]
    sizes = [chunk.stop - chunk.start for chunk in chunks]
    staging = Staging(scheme, len(weights), sizes, used, weights.dtype, gated=gated, interleaved=interleaved)
    for expert, matrix in enumerate(weights):
        for part, (chunk, size) in enumerate(zip(chunks, sizes, strict=True)):
            source = matrix[chunk, :columns]
            padded = torch.nn.functional.pad(source, (0, used.total - columns)) if used.total > columns else source
            largest = amax[expert, chunk.start] if scheme.has_scalar_scale else amax[expert, chunk, None]
            tensors = dict(zip(scheme.suffixes, form.quantize(padded.contiguous(), largest), strict=True))
            if expert == part == 0:
                _check_sample(form, tensors, source, amax[expert], used)
            for kind, tensor in tensors.items():
                staging.load(kind, tensor, expert, part, Span(0, size, size))
    return staging


def _check_sample(form: Form, tensors: dict[TensorKind, Tensor], source: Tensor, amax: Tensor, columns: Span) -> None:
    """Stop unless the first rows dequantize to their source, within the form's rounding.

    Some quantizers are GPU kernels that vLLM chooses by the card. One that swizzled its scales would pass every check
    of shapes, and give wrong weights.
    """
    scheme, count = form.scheme, min(_SAMPLE_ROWS, len(source))
    sample = Staging(scheme, 1, [count], columns, source.dtype)
    for kind, tensor in tensors.items():
        if fault := scheme.misfit(kind, Header(tensor.dtype, tuple(tensor.shape)), len(source), columns.total):
            raise ValueError(f"vLLM's quantizer gave a layout that {NAME} does not know: {fault}; {_REMEDY}")
        sample.load(kind, tensor, 0, 0, Span(0, count, len(source)))
    wanted = source[:count].float()
    largest = wanted.abs().amax(1) if scheme.has_scalar_scale else amax[:count]
    allowed = form.tolerance * largest.clamp(min=_SUBNORMAL_SHARE * amax.amax()) + _SMALLEST_STEP
    errors = (sample.read(slice(None)).dequantize()[0] - wanted).abs().amax(1)
    if not bool((errors <= allowed).all()):
        raise ValueError(
            f"vLLM's quantizer moved a weight by {float(errors.amax()):.3g}, which is more than rounding can "
            f"for {scheme}; {_REMEDY}"
        )
