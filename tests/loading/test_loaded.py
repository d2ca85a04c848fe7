"""The proof that every piece of vLLM's parameters was filled."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from loading.stored_forms import FORMS, checkpoint_of
from moe_quant_plugin.loading.loaded import LoadedShape, clear, mark
from moe_quant_plugin.loading.scheme import TensorKind

SCHEMES = [checkpoint_of(form.config).declared("m.experts.0.up_proj", expert=True) for form in FORMS.values()]


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.data(), st.sampled_from(SCHEMES), st.integers(1, 3), st.integers(1, 3), st.booleans())
def test_exactly_the_pieces_that_were_not_filled_are_found(data, scheme, experts, parts, is_padded):
    kind = data.draw(st.sampled_from([kind for kind in scheme.suffixes if kind is not TensorKind.GROUP_INDEX]))
    room = 256 if is_padded else 128
    sizes = dict(parts=[room] * parts, columns=room, used_parts=[128] * parts, used_columns=128)
    shape = LoadedShape(scheme=scheme, experts=experts, **sizes)
    is_scalar = kind is TensorKind.GLOBAL_SCALE or (kind is TensorKind.SCALES and not scheme.block_rows)
    dimensions = (parts,) if is_scalar else scheme.shape(kind, room * parts, room)
    tensor = torch.empty(experts, *dimensions, dtype=scheme.dtypes(kind)[0])
    assert shape.fits(kind, tensor)
    clear(tensor)
    pieces = shape.pieces(kind, tensor)
    for piece in pieces:
        mark(piece)

    skipped = data.draw(st.sets(st.tuples(st.integers(0, experts - 1), st.integers(0, parts - 1))))
    for expert in range(experts):
        for part, piece in enumerate(pieces):
            clear(piece[expert, 1:] if (expert, part) in skipped else piece[expert])  # one row is enough to miss
    assert set(shape.unloaded(kind, tensor)) == skipped
