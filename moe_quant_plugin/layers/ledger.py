"""What one load has packed, for the start-up summary and for the key of vLLM's compile cache."""

import hashlib
import os
import weakref
from collections import Counter
from typing import Any

from vllm.logger import init_logger

from moe_quant_plugin.dialects.scheme import Scheme
from moe_quant_plugin.ops import PackedMatrix
from moe_quant_plugin.settings import NAME, read_settings

_logger = init_logger(f"vllm.{NAME}")  # vLLM shows only the loggers under its own name
_MARK = f"-{NAME}_layouts_"


class Ledger:
    def __init__(self, vllm_config: Any, dialect: str) -> None:
        self.settings, self.dtype = read_settings(vllm_config.additional_config), vllm_config.model_config.dtype
        self.is_dummy = vllm_config.load_config.load_format == "dummy"
        self._dialect, self._compilation = dialect, vllm_config.compilation_config
        self._chosen_cache_dir = self._compilation.cache_dir
        self._mark = ""
        self._pending: weakref.WeakSet = weakref.WeakSet()
        self._layers: Counter[tuple[str, str]] = Counter()
        self._notes: dict[str, list[str]] = {}
        self._bytes = 0

    def expect(self, method: object) -> None:
        self._pending.add(method)

    def note(self, layer: str, note: str) -> None:
        self._notes.setdefault(note, []).append(layer)

    def note_16bit(self, layer: str) -> None:
        """For a layer that has no kernel for FP8 activations."""
        if self.settings.activations == "fp8":
            self.note(layer, "it keeps 16-bit activations; only MXFP4 experts on sm90 can use FP8")

    def record(self, method: object, layer: str, kind: str, scheme: Scheme, *matrices: PackedMatrix) -> None:
        self._key_compile_cache(layer, matrices)
        rounds = all(matrix.layout.rounds_to_fp8 for matrix in matrices)
        self._layers[kind, f"{scheme}{', large calls with FP8 activations' * rounds}"] += 1
        self._bytes += sum(tensor.nbytes for matrix in matrices for tensor in matrix.tensors().values())
        for note in dict.fromkeys(note for matrix in matrices for note in matrix.layout.notes):
            self.note(layer, note)
        self._pending.discard(method)
        if not self._pending:
            _logger.info("%s", self._summary(matrices[0]))

    def _key_compile_cache(self, layer: str, matrices: tuple[PackedMatrix, ...]) -> None:
        """A traced graph holds each layout as a constant, and layouts depend on the weights, which vLLM does not hash.

        It does hash the list of enabled and disabled custom ops, when it first runs the model, and every copy of its
        config shares that list. So we disable an op that does not exist, named after all layouts so far.
        """
        facts = [self._mark, layer, [(matrix.layout.key, list(matrix.tensors())) for matrix in matrices]]
        digest = hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
        custom_ops = self._compilation.custom_ops
        custom_ops[:] = [*(op for op in custom_ops if op != self._mark), _MARK + digest]
        self._mark = _MARK + digest
        if self._chosen_cache_dir:  # vLLM uses a folder that the user chose with no hash at all
            self._compilation.cache_dir = os.path.join(self._chosen_cache_dir, f"{NAME}_{digest}")

    def _summary(self, matrix: PackedMatrix) -> str:
        engine = "CUDA kernels" if matrix.codes.is_cuda else "the plain-torch reference"
        lines = [
            f"{NAME}: {self._dialect} checkpoint on {engine}, {matrix.layout.format.dtype_name} activations, "
            f"{self._bytes / 2**20:,.1f} MiB of packed weights on this rank"
        ]
        for (kind, scheme), count in self._layers.items():
            lines.append(f"{count} {kind} layer{'s' * (count > 1)}: {scheme}")
        for note, layers in self._notes.items():
            lines.append(f"{layers[0]}{f' and {len(layers) - 1} more' if layers[1:] else ''}: {note}")
        return "\n  ".join(lines)
