"""What every dialect answers."""

import abc
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from moe_quant_plugin.loading.dialects.patterns import NameList
from moe_quant_plugin.loading.scheme import Scheme


class Dialect(abc.ABC):
    """A parsed quantization config. The constructor refuses one that cannot be served."""

    name: ClassVar[str]
    methods: ClassVar[tuple[str, ...]]  # values of `quant_method`, with those that vLLM rewrites it to
    side_file: ClassVar[str | None] = None  # where the tool also, or only, writes the config

    skipped = NameList([])

    @abc.abstractmethod
    def __init__(self, config: Mapping[str, Any], model: Mapping[str, Any]) -> None:
        """`config` is the quantization config, and `model` the rest of config.json."""

    @abc.abstractmethod
    def scheme(self, module: str, expert: bool) -> Scheme | None:
        """What the config says of a module that is not in `skipped`. This decides only where there are no headers."""

    @abc.abstractmethod
    def candidates(self, module: str, expert: bool) -> Iterable[Scheme]:
        """The schemes that a quantized module may have, likeliest first. The first that fits its tensors is taken."""

    def quantizes_head(self, module: str) -> bool:
        """Whether the config asks for a quantized output head, which tools leave plain without listing it."""
        return False
