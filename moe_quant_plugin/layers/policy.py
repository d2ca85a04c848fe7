"""What a card and the settings decide for each layer. Loading and `moe-quant inspect` both ask here."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass

import torch

from moe_quant_plugin.formats.activation_format import ActivationFormat
from moe_quant_plugin.formats.options import Options
from moe_quant_plugin.formats.packed import MatrixSpec
from moe_quant_plugin.formats.quantized import WeightType
from moe_quant_plugin.kernels import cards
from moe_quant_plugin.loading.errors import Unsupported
from moe_quant_plugin.loading.scheme import Scheme
from moe_quant_plugin.runtime.gpu import gpu
from moe_quant_plugin.settings import NAME, Settings

EXPANDED = "vLLM computes this module itself, so it is dequantized as it loads"
# Why a quantized layer runs on vLLM's kernels, where that is not for a lack of ours.
IN_ATTENTION = "it is part of vLLM's attention kernel, which rounds its activations to FP8"
OWN_METHOD = "the model runs it by a method of its own"
TCGEN05 = "they use this card's FP8 and FP4 tensor cores, which ours do not"
MERGED = "its parts have unequal scales, which vLLM merges into one, so its weights are not exactly as stored"


def current_arch(device_type: str) -> int | None:
    """The compute capability that kernels are built for, which may be an emulated one. None without a GPU."""
    return gpu(torch.cuda.current_device()).card.arch if device_type == "cuda" else None


def is_read_by_attention(layer: str) -> bool:
    """DeepSeek-V4's attention multiplies by this weight in a kernel of its own."""
    return layer.endswith(".wo_a")


def is_read_through_identity(layer: str) -> bool:
    """MLA learns these weights by multiplying an identity matrix, which only a dynamic scale rounds exactly."""
    return layer.endswith(".kv_b_proj")


def _takes_fp8(kind: str, weights: WeightType) -> bool:
    """Whether any card multiplies such a layer by FP8 activations."""
    return weights.is_e4m3 or weights is WeightType.INT4 or (weights is WeightType.MXFP4 and kind == "MoE")


@dataclass(frozen=True)
class Policy:
    """An `arch` of None stands for the plain-torch reference. A card that cannot run `dtype` is refused at once."""

    arch: int | None
    dtype: torch.dtype
    settings: Settings
    batch_invariant: bool = False

    def __post_init__(self) -> None:
        if self.arch is not None and self.dtype != torch.float32:
            cards.require_support(self.arch, WeightType.INT4, self.dtype)  # a type that every card takes

    def admit(self, *schemes: Scheme) -> None:
        """Refuse weights that the card cannot run, whoever's kernels would. float32 is left to vLLM's."""
        if self.arch is not None and self.dtype != torch.float32:
            for scheme in schemes:
                if scheme.weight_type is not WeightType.MXFP8:  # which vLLM's may run where ours do not
                    cards.require_support(self.arch, scheme.weight_type, self.dtype)

    def lacks(self, schemes: Sequence[Scheme]) -> Unsupported | None:
        """Weights that are admitted, but that our kernels do not run on this card."""
        for scheme in schemes:
            if self.arch is not None and scheme.weight_type not in cards.architecture(self.arch).weights:
                return Unsupported(f"{scheme.weight_type.name} weights on {self.card}")
        return None

    @property
    def may_quantize_activations(self) -> bool:
        return self.settings.activations != ActivationFormat.A16

    @property
    def has_tcgen05(self) -> bool:
        return self.arch is not None and cards.architecture(self.arch).has_tcgen05

    def prefers_vllm(self, schemes: Sequence[Scheme]) -> bool:
        """Whether vLLM's kernels are the faster ones for such weights, and the settings allow them."""
        is_allowed = self.settings.fallback == "auto" and self.may_quantize_activations
        return is_allowed and self.has_tcgen05 and not any(scheme.weight_type.is_integer for scheme in schemes)

    def why_vllm(
        self, schemes: Sequence[Scheme], refusal: ValueError | None, is_exact_in_vllm: Callable[[], bool]
    ) -> str | None:
        """Who serves a quantized layer: None for our kernels, or else why vLLM's do. Raises if neither may.

        `refusal` says why ours cannot, if so: a scheme that we lack (`schemes` is then empty), a feature or a limit.
        `is_exact_in_vllm` says whether vLLM would take the layer and keep its weights as they are stored.
        """
        self.admit(*schemes)
        if (refusal := refusal or self.lacks(schemes)) is None:
            return TCGEN05 if self.prefers_vllm(schemes) and is_exact_in_vllm() else None
        if self.settings.fallback == "never":
            raise refusal
        return refusal.reason if isinstance(refusal, Unsupported) else str(refusal).split(". ")[0]

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def _has_wgmma(self) -> bool:
        return self.arch is not None and cards.architecture(self.arch).has_wgmma

    def activations(self, kind: str, schemes: Sequence[Scheme]) -> tuple[ActivationFormat, list[str]]:
        """The activation type to pack a layer for, and why that is not the one that was wanted, if so."""
        wanted = self._declared(kind, schemes) if self.settings.activations == "auto" else self.settings.activations
        if wanted != ActivationFormat.FP8:
            return ActivationFormat(wanted), []  # packing notes the matrices that cannot have INT8
        weights = {scheme.weight_type for scheme in schemes}
        if self.arch is not None and all(
            _takes_fp8(kind, one) and cards.multiplies_fp8(self.arch, one) for one in weights
        ):
            return ActivationFormat.FP8, []
        reason = "FP8 ones need FP8 weights on sm89, sm90 or sm12x, or on sm90 MXFP8 or INT4 weights or MXFP4 experts"
        if self.has_tcgen05:
            reason = "this card only emulates the FP8 instruction that our kernels use"
        return ActivationFormat.A16, [f"it keeps 16-bit activations, since {reason}"]

    @staticmethod
    def _declared(kind: str, schemes: Sequence[Scheme]) -> ActivationFormat:
        """What the checkpoint declares for all of a layer's matrices, if some card has kernels for that."""
        declared, *others = {scheme.activations for scheme in schemes}
        if others or (declared.is_fp8 and not all(_takes_fp8(kind, scheme.weight_type) for scheme in schemes)):
            return ActivationFormat.A16
        return declared

    def options(self, kind: str, schemes: Sequence[Scheme]) -> Options:
        """What to pack a layer with."""
        activations, _ = self.activations(kind, schemes)
        return Options(activations, self.settings.accumulation, self.settings.cuda_core_gemm, self.batch_invariant)

    def rounding(self, layouts: Sequence[MatrixSpec]) -> str | None:
        """The 8-bit type that a layer's large calls may round their activations to."""
        if self.arch is not None and all(layout.policy.activations is ActivationFormat.INT8 for layout in layouts):
            return "INT8"
        return "FP8" if all(layout.policy.activations.is_fp8 for layout in layouts) else None

    @property
    def kernel(self) -> str:
        """The main loops by their names in docs/cards.md, for `inspect --json`."""
        return "the reference" if self.arch is None else "Marlin and wgmma" if self._has_wgmma else "Marlin"

    @property
    def kernel_in_words(self) -> str:
        """For people, who would take "Marlin" for vLLM's kernel of that name."""
        return f"{NAME}'s {'plain-torch reference' if self.arch is None else 'kernels'}"

    @property
    def settings_in_words(self) -> str:
        settings = [f"{key}={value}" for key, value in asdict(self.settings).items()]
        return ", ".join(settings + ["VLLM_BATCH_INVARIANT=1"] * self.batch_invariant)

    @property
    def card(self) -> str:
        if self.arch is None:
            return "the plain-torch reference"
        return f"sm{self.arch} ({cards.architecture(self.arch).name})"

    @property
    def remarks(self) -> list[str]:
        """What holds for all layers."""
        if self.arch is None:
            return ["There is no GPU, and the reference never rounds activations"]
        if self._has_wgmma:
            return [f"{NAME}'s mma.sync kernel serves small calls, and its wgmma kernel large ones"]
        remarks = [f"{NAME}'s mma.sync kernel serves calls of every size, since only sm90 has wgmma"]
        if cards.architecture(self.arch).has_fast_fp16_accum and self.settings.accumulation == "auto":
            remarks.append('Large calls add short runs of products in FP16; "accumulation": "fp32" turns that off')
        return remarks

    @property
    def cuda_core_remarks(self) -> list[str]:
        """What holds for linear layers with FP8 weights."""
        setting = self.settings.cuda_core_gemm
        if self.arch is None or self.batch_invariant or setting == "off":
            return []
        if setting == "on":
            return ["FP8 linear layers run calls of up to 4 rows on the CUDA cores"]
        has_fp8 = cards.architecture(self.arch).has_fp8
        return ["Small FP8 linear layers run calls of 1 or 2 rows on the CUDA cores"] * has_fp8
