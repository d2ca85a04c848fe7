"""The vLLM features that our layers cannot serve."""

from typing import Any

from vllm import envs

from moe_quant_plugin.settings import NAME

_PROCESSED_WEIGHTS = ("sharded_state", "runai_streamer_sharded", "tensorizer", "ipc_cache", "modelexpress")


def _refuse(features: dict[str, Any]) -> None:
    if used := [name for name, is_used in features.items() if is_used]:
        raise ValueError(
            f"{NAME} does not support {', or '.join(used)}; turn that off, or serve without --quantization {NAME}"
        )


def _has_quantized_draft(config: Any) -> bool:
    draft = getattr(config.speculative_config, "draft_model_config", None)
    return (
        draft is not None and draft is not config.speculative_config.target_model_config and draft.quantization == NAME
    )


def check_engine(config: Any) -> None:
    parallel, offload, kernels = config.parallel_config, config.offload_config, config.kernel_config
    load_format = config.load_config.load_format
    _refuse(
        {
            "LoRA (--enable-lora)": config.lora_config is not None,
            "expert load balancing (--enable-eplb)": parallel.enable_eplb,
            "elastic expert parallelism (--enable-elastic-ep)": parallel.enable_elastic_ep,
            "dual batch overlap (--enable-dbo)": parallel.enable_dbo,
            "CPU offload (--cpu-offload-gb)": offload.uva.cpu_offload_gb,
            "CPU offload (--offload-group-size)": offload.prefetch.offload_group_size,
            "sleep mode (--enable-sleep-mode)": config.model_config.enable_sleep_mode,
            "weight transfer (--weight-transfer-config)": config.weight_transfer_config is not None,
            "direct weight reload (VLLM_RELOAD_MODE)": envs.VLLM_RELOAD_MODE == "direct",
            "batch invariance (VLLM_BATCH_INVARIANT)": envs.VLLM_BATCH_INVARIANT,
            "online quantization (--quantization-config)": config.model_config.quantization_config is not None,
            "speculative decoding with a quantized draft (--speculative-config)": _has_quantized_draft(config),
            "vLLM's specialized decode kernels (--monokernel)": kernels.monokernel,
            f"a choice of vLLM's MoE kernels (--moe-backend {kernels.moe_backend})": kernels.moe_backend != "auto",
            f"a choice of vLLM's linear kernels (--linear-backend {kernels.linear_backend})": (
                kernels.linear_backend != "auto"
            ),
            f"--load-format {load_format}": load_format in _PROCESSED_WEIGHTS,
        }
    )


def check_experts(parallel: Any) -> None:
    """Takes a FusedMoEParallelConfig. Of the ways to exchange tokens, only vLLM's plain one needs nothing of us."""
    exchanges = parallel.use_all2all_kernels and not parallel.use_ag_rs_all2all_kernels
    _refuse({f"--all2all-backend {parallel.all2all_backend} (allgather_reducescatter works)": exchanges})
