"""Lays out and packs the Python twins of the kernels' parameter structs, by the C++ rules.

A twin is a dataclass whose fields have the C++ members' names and order. Each is annotated with one of the types here,
or with another twin. `Kernel.source` asserts every offset and size, so a twin that drifts from its struct does not
compile.
"""

import dataclasses
import functools
import struct
import typing
from collections.abc import Callable
from typing import Annotated, NamedTuple

TENSOR_MAP_BYTES, TENSOR_MAP_ALIGNMENT = 128, 64


class _Scalar(NamedTuple):
    code: str  # for the struct module
    alignment: int


Pointer = Annotated[int, _Scalar("Q", 8)]  # a device address, or 0 for null
I64 = Annotated[int, _Scalar("q", 8)]
I32 = Annotated[int, _Scalar("i", 4)]
U32 = Annotated[int, _Scalar("I", 4)]
F32 = Annotated[float, _Scalar("f", 4)]
TensorMap = Annotated[bytes, _Scalar(f"{TENSOR_MAP_BYTES}s", TENSOR_MAP_ALIGNMENT)]


class Member(NamedTuple):
    """A scalar anywhere inside a struct."""

    path: str  # such as "weights.codes", which names it in Python and in C++ alike
    offset: int
    code: str

    @property
    def size(self) -> int:
        return struct.calcsize(f"={self.code}")


class StructLayout:
    """The bytes of one parameter struct. Get one from `layout_of`.

    `pack(twin)` returns them, and raises if a value does not fit its member. Every launch calls it, so it is generated
    as one expression, such as `pack(twin.weights.codes, twin.weights.records, ...)`. A loop would be much slower.
    """

    def __init__(self, members: list[Member], size: int) -> None:
        self.members, self.size = tuple(members), size
        codes, end = "=", 0
        for member in members:
            codes, end = f"{codes}{member.offset - end}x{member.code}", member.offset + member.size
        values = ", ".join(f"twin.{member.path}" for member in members)
        scope = {"pack": struct.Struct(f"{codes}{size - end}x").pack}
        self.pack: Callable[[object], bytes] = eval(f"lambda twin: pack({values})", scope)


@functools.cache
def layout_of(twin: type, **template_arguments: type) -> StructLayout:
    """`template_arguments` gives the twins of those fields whose C++ type is a template parameter."""
    members, size, _ = _lay_out(twin, template_arguments)
    return StructLayout(members, size)


def _lay_out(twin: type, template_arguments: dict[str, type]) -> tuple[list[Member], int, int]:
    """The members, the size and the alignment."""
    annotations = typing.get_type_hints(twin, include_extras=True) | template_arguments
    members, end, alignment = [], 0, 1
    for field in dataclasses.fields(twin):
        annotation = annotations[field.name]
        if dataclasses.is_dataclass(annotation):
            nested, size, own_alignment = _lay_out(typing.cast(type, annotation), {})
            inner = [member._replace(path=f"{field.name}.{member.path}") for member in nested]
        else:
            _, (code, own_alignment) = typing.get_args(annotation)
            inner = [Member(field.name, 0, code)]
            size = inner[0].size
        start = end + -end % own_alignment
        members += [member._replace(offset=start + member.offset) for member in inner]
        end, alignment = start + size, max(alignment, own_alignment)
    return members, end + -end % alignment, alignment
