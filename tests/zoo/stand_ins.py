"""What vLLM's models need in order to be built and loaded on a CPU. Nothing here ever computes a result."""

import importlib.util
import os
import sys
from unittest import mock

import torch

from moe_quant_plugin.testing import use_cpu_engine

# The classes under `vllm.models` that serve these architectures on NVIDIA GPUs, where a CPU would get others.
NVIDIA_CLASSES = {
    "DeepseekV32ForCausalLM": "deepseek_v32.nvidia.model:DeepseekV32ForCausalLM",
    "DeepseekV4ForCausalLM": "deepseek_v4.nvidia.model:DeepseekV4ForCausalLM",
    "DeepseekV4ForConditionalGeneration": "deepseek_v4.common.vl_model:DeepseekV4ForConditionalGeneration",
    "GlmMoeDsaForCausalLM": "deepseek_v32.nvidia.model:DeepseekV32ForCausalLM",
    "HYV4VLForConditionalGeneration": "hy_v4.common.vl_model:HYV4VLForConditionalGeneration",
    "MistralLarge4ForCausalLM": "mistral.mistral_large4.nvidia.model:MistralLarge4ForCausalLM",
    "Qwen3_5MoeForCausalLM": "qwen3_5.nvidia.model:Qwen3_5MoeForCausalLM",
    "Qwen3_5MoeForConditionalGeneration": "qwen3_5.nvidia.model:Qwen3_5MoeForConditionalGeneration",
}


def install(scratch):
    """For the rest of this process, which must not have imported vLLM yet."""
    use_cpu_engine()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Hides GPUs too, but leaves Triton on, so that its kernels can be defined.
    for module in ("vllm.vllm_flash_attn", "vllm.vllm_flash_attn.flash_attn_interface"):
        sys.modules[module] = mock.MagicMock()

    from vllm.config import ModelConfig, VllmConfig, set_current_vllm_config
    from vllm.distributed import init_distributed_environment, initialize_model_parallel
    from vllm.plugins import load_general_plugins
    from vllm.v1.worker.workspace import init_workspace_manager

    load_general_plugins()
    with set_current_vllm_config(VllmConfig()):
        init_distributed_environment(1, 0, f"file://{scratch}/group", 0, "gloo")
        initialize_model_parallel()
    _accept_any_attention()
    _keep_plain_weights()
    _pass_for_hopper()
    _use_nvidia_classes()
    init_workspace_manager(torch.device("cpu"))
    # vLLM would start an interpreter to inspect each model's class, in order to keep CUDA out of this process.
    _replace("vllm.model_executor.models.registry._run_in_subprocess", lambda inspect: inspect())
    # To answer this, vLLM would load an image processor, which the checkpoints lack.
    ModelConfig._supports_multimodal_inputs = lambda config: config.is_multimodal_model


def _replace(target, value):
    mock.patch(target, value).start()


def _accept_any_attention():
    from vllm.platforms import current_platform

    choose = current_platform.get_attn_backend_cls

    def choose_dense(backend, attn_selector_config, **rest):
        return choose(backend, attn_selector_config._replace(use_sparse=False), **rest)

    type(current_platform).get_attn_backend_cls = staticmethod(choose_dense)
    _replace("vllm.v1.attention.backends.mla.cpu_mla.CPUMLAImpl.is_sparse", True)


def _keep_plain_weights():
    """On a CPU, vLLM would repack unquantized weights for its compiled library. On a GPU they stay as loaded."""

    def use_torch(layer, remove_weight):
        layer.cpu_linear = torch.nn.functional.linear

    layers = "vllm.model_executor.layers"
    experts = f"{layers}.fused_moe.unquantized_fused_moe_method"
    _replace(f"{layers}.utils.dispatch_cpu_unquantized_gemm", use_torch)
    _replace(f"{experts}.select_unquantized_moe_backend", lambda moe_config: (None, None))
    _replace(f"{experts}.UnquantizedFusedMoEMethod.process_weights_after_loading", lambda method, layer: None)


def _pass_for_hopper():
    """Get past the places where a model's constructor asks for a GPU."""
    from vllm.config import VllmConfig
    from vllm.model_executor.layers.fused_moe import FusedMoEConfig
    from vllm.platforms import current_platform
    from vllm.platforms.interface import DeviceCapability
    from vllm.v1.attention.backends import fa_utils

    platform = type(current_platform)
    platform.get_device_capability = staticmethod(lambda device_id=0: DeviceCapability(9, 0))
    torch.cuda.Stream = torch.cuda.Event = mock.MagicMock
    torch.accelerator.current_device_index = lambda: 0
    fa_utils.compile_flash_attn_varlen_func_from_specs = None
    torch.ops._C.gelu_quick = None
    VllmConfig._get_standalone_cpu_model_runner_unsupported_features = lambda config: []
    # Experts with no gate are refused on a CPU.
    FusedMoEConfig.__post_init__ = mock.patch.object(platform, "is_cuda_alike", lambda _: True)(
        FusedMoEConfig.__post_init__
    )


def _use_nvidia_classes():
    from vllm import ModelRegistry
    from vllm.models.deepseek_v41.quant_config import DeepseekV4FP8Config

    for architecture, path in NVIDIA_CLASSES.items():
        ModelRegistry.register_model(architecture, f"vllm.models.{path}")
    _replace("vllm.models.deepseek_v4.DeepseekV4FP8Config", DeepseekV4FP8Config)  # This one also knows V4.1.
    # This package's own `__init__` raises on a CPU.
    package = "vllm.models.mistral.mistral_large4"
    sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))
