"""One row of the zoo's table."""

from dataclasses import dataclass, field

from zoo.schemes import CT_INT4, CT_MXFP8, CT_W8A8, FP8_BLOCK, NVFP4, Scheme


@dataclass(frozen=True)
class Architecture:
    """How to write a tiny checkpoint of one entry of vLLM's registry.

    Attributes:
        name: The name in the registry, and in the checkpoint's `architectures`.
        config: Settings on top of `configs.TINY`. A nested config is a nested dict.
        transformers_class: The class that gives the config and the tensors' names, if it is not called `name`.
            It is the config's class where the model borrows another's code.
        model_type: For an architecture that transformers lacks. The tensors are then named after vLLM's parameters.
        fused: With `model_type`, the parts on disk of the fused layers that `packed_modules_mapping` does not
            explain: a list of names, or each name with its number of rows.
        renames: Regular expressions and their replacements, applied in order to the tensors' names. None drops one.
        extra_tensors: Shapes, by name on disk, to add or to replace.
        plain: A regular expression for the modules that stay in BF16, beside those of `checkpoints.ALWAYS_PLAIN`.
        also_skipped: More names for the skip list: vLLM's for a plain layer that it cannot match to its parts there.
        fp8, int4, fp4: The scheme of each kind, or None where vLLM's loader for the model takes no usual one.
        others: Further schemes, whose kind is their name. None stands for MXFP8 and W8A8 from compressed-tensors, if
            the model takes that tool's INT4.
        read_by_model: Layers whose weight the model reads itself, so that the plugin can only dequantize them.
        unfused: Layers of the twin that the quantized model may build as several, by the last part of their names.
        engine: More arguments for vLLM's `EngineArgs`.
        stand_ins: Replacements, by dotted name, for parts of the model that need a GPU or a package that we lack.
    """

    name: str
    config: dict = field(default_factory=dict)
    transformers_class: str | None = None
    model_type: str | None = None
    fused: dict[str, list[str] | dict[str, int]] = field(default_factory=dict)
    renames: dict = field(default_factory=dict)
    extra_tensors: dict[str, tuple[int, ...]] = field(default_factory=dict)
    plain: str | None = None
    also_skipped: tuple[str, ...] = ()
    fp8: Scheme | None = FP8_BLOCK
    int4: Scheme | None = CT_INT4
    fp4: Scheme | None = NVFP4
    others: tuple[Scheme, ...] | None = None
    read_by_model: tuple[str, ...] = ()
    unfused: dict[str, list[str]] = field(default_factory=dict)
    engine: dict = field(default_factory=dict)
    stand_ins: dict[str, object] = field(default_factory=dict)

    @property
    def schemes(self):
        usual = {kind: scheme for kind in ("fp8", "int4", "fp4") if (scheme := getattr(self, kind))}
        others = (CT_MXFP8, CT_W8A8) * (self.int4 is CT_INT4) if self.others is None else self.others
        return usual | {scheme.name: scheme for scheme in others}
