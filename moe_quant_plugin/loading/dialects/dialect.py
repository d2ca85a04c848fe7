"""What every dialect answers."""

import abc
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, TypeVar

from moe_quant_plugin.loading.dialects.patterns import NameList
from moe_quant_plugin.loading.errors import Unsupported
from moe_quant_plugin.loading.scheme import Scheme

S = TypeVar("S")


class Dialect(abc.ABC):
    """A parsed quantization config.

    The constructor raises Unsupported if our kernels can serve no module. If they lack only some modules' scheme,
    `scheme` and `candidates` raise it for those, so that a module which is never built does not matter.
    """

    name: str
    methods: ClassVar[tuple[str, ...]]  # values of `quant_method`, with those that vLLM rewrites it to
    side_file: ClassVar[str | None] = None  # where the tool also, or only, writes the config

    skipped = NameList([])
    lacking: Unsupported | None = None  # the first of the config's schemes that our kernels lack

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

    def _deferred(self, parse: Callable[..., S], *arguments: Any) -> S | Unsupported:
        """What `parse` returns or, to be given to `supported` when a module needs it, its refusal."""
        try:
            return parse(*arguments)
        except Unsupported as refusal:
            self.lacking = self.lacking or refusal
            return refusal


def supported(scheme: S | Unsupported) -> S:
    if isinstance(scheme, Unsupported):
        raise Unsupported(*scheme.args)
    return scheme


class Foreign(Dialect):
    """The config of a checkpoint that has nothing for our kernels."""

    lacking: Unsupported

    def __init__(self, name: str, lacking: Unsupported) -> None:
        self.name, self.lacking = name, lacking

    def scheme(self, module: str, expert: bool) -> Scheme | None:
        raise self.lacking

    def candidates(self, module: str, expert: bool) -> Iterable[Scheme]:
        raise self.lacking
