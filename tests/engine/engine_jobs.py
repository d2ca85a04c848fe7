"""What the engine tests do inside an engine's process. These only observe; the tests judge."""

import contextlib
import importlib.util
import io
import os
import runpy
import sys
from typing import Any

# Each list is one batch of prompts. Between them they reach the kernels for many rows and for few. Three
# requests decode in the CUDA graph for four, whose last row has the expert -1.
BATCHES = [[31, 30, 29], [31], [16], [8], [1], [2], [3], [4], [5, 9]]


def describe_rank(model: Any) -> dict[str, Any]:
    from vllm.compilation.counter import compilation_counter
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

    modules = dict(model.named_modules())
    methods = {name: type(m.quant_method) for name, m in modules.items() if getattr(m, "quant_method", None)}
    experts = [m for m in modules.values() if isinstance(m, RoutedExperts)]
    packed = [m.quant_method.w2 for m in experts if hasattr(m.quant_method, "w2")]
    chosen = [m.quant_method for name, m in modules.items() if name in methods]
    matrices = [found for method in chosen for found in vars(method).values() if type(found).__name__ == "PackedMatrix"]
    return {
        "packed_bytes": sum(tensor.nbytes for matrix in matrices for tensor in matrix.tensors().values()),
        "weight_bytes": sum(parameter.nbytes for parameter in model.parameters()),
        "rounds_to_int8": [matrix.layout.rounds_to_int8 for matrix in matrices],
        "methods": {name: f"{method.__module__}.{method.__name__}" for name, method in methods.items()},
        "kv_scales": [[m._k_scale_float, m._v_scale_float] for m in modules.values() if hasattr(m, "_k_scale_float")],
        "experts": experts[0].moe_config.num_local_experts,
        "expert_width": experts[0].moe_config.intermediate_size_per_partition,
        "rounds_to_fp8": [matrix.layout.rounds_to_fp8 for matrix in packed],
        "traced": any(vars(m).get("compiled") or vars(m).get("aot_compiled_fn") for m in modules.values()),
        "cuda_graphs": compilation_counter.num_cudagraph_captured,
        "devices": sorted({tensor.device.type for tensor in model.parameters() if tensor.numel() > 1}),
    }


def generate(model: str, prompt: list[int], options: dict[str, Any], plugins: str | None = None) -> dict[str, Any]:
    """Each rank's description, and each request's logprobs: [position in the prompt, next token].

    A request is a prefix of the prompt. It is made to continue with the prompt's next token, so that its decode step
    has known logits too; vLLM reports logprobs from before that constraint.
    """
    if plugins is not None:
        os.environ["VLLM_PLUGINS"] = plugins
    from vllm import LLM, SamplingParams

    if importlib.util.find_spec("cutlass") is None:
        _route_without_cute_dsl()
    engine = LLM(model, skip_tokenizer_init=True, max_logprobs=-1, **options)
    vocabulary = engine.model_config.get_vocab_size()
    everything = {"logprobs": vocabulary, "prompt_logprobs": vocabulary, "detokenize": False, "ignore_eos": True}
    logprobs = []
    for lengths in BATCHES:
        requests = [{"prompt_token_ids": prompt[:length]} for length in lengths]
        sampling = [
            SamplingParams(temperature=0, max_tokens=2, allowed_token_ids=[prompt[length]], **everything)
            for length in lengths
        ]
        for result in engine.generate(requests, sampling, use_tqdm=False):
            rows = [*result.prompt_logprobs[1:], *result.outputs[0].logprobs]
            logprobs.append([[row[token].logprob for token in range(vocabulary)] for row in rows])
    return {"ranks": engine.apply_model(describe_rank), "logprobs": logprobs, "imported": _imported_modules()}


def choose_quantization(models: list[str], plugins: str | None = None) -> dict[str, Any]:
    """For each model, with no flag given: the method's name and its config class."""
    if plugins is not None:
        os.environ["VLLM_PLUGINS"] = plugins
    from vllm import EngineArgs

    configs = [EngineArgs(model, skip_tokenizer_init=True).create_engine_config() for model in models]
    choices = [[config.model_config.quantization, repr(type(config.quant_config))] for config in configs]
    return {"choices": choices, "imported": _imported_modules()}


def run_script(path: str, arguments: list[str], typed: str = "") -> dict[str, Any]:
    """What a script prints, and what it exits with. Unlike a new interpreter, this need not import vLLM again."""
    sys.argv, sys.stdin, status = [path, *arguments], io.StringIO(typed), None
    sys.path.insert(0, os.path.dirname(path))
    output = io.StringIO()
    output.fileno = sys.stdout.fileno  # vLLM asks for it.
    with contextlib.redirect_stdout(output):
        try:
            runpy.run_path(path, run_name="__main__")
        except SystemExit as ending:
            status = ending.code
    return {"output": output.getvalue(), "status": status}


def _imported_modules() -> list[str]:
    return [name for name in sys.modules if name.startswith("moe_quant_plugin.")]


def _route_without_cute_dsl() -> None:
    """On Hopper, vLLM sends GLM's FP32 router to a CuTe DSL kernel even where that package is not installed."""
    from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear

    GateLinear._register_sm90_bf16x3_warmup = lambda gate: setattr(gate, "allow_bf16x3_router_gemm", False)
