"""Find the MoE architectures of vLLM's registry. It reads source, since some models cannot be imported on a CPU."""

import functools
import re
from pathlib import Path

import vllm
from vllm.model_executor.models import registry

_ROOT = Path(vllm.__file__).parent.parent
_BUILDS_EXPERTS = re.compile(r"\b(FusedMoE\w*|fused_experts)\(|^class \w+(MoE|Moe)\w*\(", re.MULTILINE)


@functools.cache
def _source(module):
    """A model is a file, or a package under `vllm.models`."""
    if module.startswith("vllm.models."):
        return "".join(path.read_text() for path in sorted(_ROOT.joinpath(*module.split(".")[:3]).rglob("*.py")))
    path = _ROOT.joinpath(*module.split(".")).with_suffix(".py")
    return path.read_text() if path.exists() else ""


def _is_moe(module, seen=()):
    """Whether the module builds experts, or takes a model or a decoder layer from one that does."""
    source = _source(module)
    if _BUILDS_EXPERTS.search(source):
        return True
    imports = re.findall(
        r"from (\.|vllm\.model_executor\.models\.|vllm\.models\.)(\w+)[\w.]* import (\([^)]*\)|.*)", source
    )
    return any(
        _is_moe(other, (*seen, module))
        for package, name, names in imports
        if re.search(r"(ForCausalLM|ForConditionalGeneration|Model|MoE)\b", names)
        and (other := ("vllm.model_executor.models." if package == "." else package) + name) not in (*seen, module)
    )


def moe_architectures():
    """Draft models are left out, since they load only beside their target."""
    found = set()
    for name, (module, class_name) in registry._VLLM_MODELS.items():
        if name in registry._SPECULATIVE_DECODING_MODELS or name in registry._TRANSFORMERS_BACKEND_MODELS:
            continue
        module = module if module.startswith("vllm.") else f"vllm.model_executor.models.{module}"
        if "moe" in (name + class_name).lower() or _is_moe(module):
            found.add(name)
    return found
