"""What the engine tests do inside an engine's process. These only observe; the tests judge."""

import contextlib
import importlib.util
import io
import multiprocessing
import os
import runpy
import socket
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
    kernels = [m.quant_method.moe_kernel for m in experts if m.quant_method.moe_kernel]
    packed = [m.quant_method.w2 for m in experts if hasattr(m.quant_method, "w2")]
    chosen = [m.quant_method for name, m in modules.items() if name in methods]
    matrices = [found for method in chosen for found in vars(method).values() if type(found).__name__ == "PackedMatrix"]
    return {
        "packed_bytes": sum(tensor.nbytes for matrix in matrices for tensor in matrix.tensors().values()),
        "weight_bytes": sum(parameter.nbytes for parameter in model.parameters()),
        "rounds_to_int8": [matrix.layout.policy.activations == "int8" for matrix in matrices],
        "methods": {name: f"{method.__module__}.{method.__name__}" for name, method in methods.items()},
        "kv_scales": [[m._k_scale_float, m._v_scale_float] for m in modules.values() if hasattr(m, "_k_scale_float")],
        "experts": experts[0].moe_config.num_local_experts,
        "expert_width": experts[0].moe_config.intermediate_size_per_partition,
        "rounds_to_fp8": [matrix.layout.policy.activations.is_fp8 for matrix in packed],
        "modular": sorted({type(part).__name__ for k in kernels for part in (k.prepare_finalize, k.fused_experts)}),
        "mapped_bytes": sum(p.nbytes for p in model.parameters() if getattr(p, "_vllm_is_uva_offloaded", False)),
        "traced": any(vars(m).get("compiled") or vars(m).get("aot_compiled_fn") for m in modules.values()),
        "cuda_graphs": compilation_counter.num_cudagraph_captured,
        "devices": sorted({tensor.device.type for tensor in model.parameters() if tensor.numel() > 1}),
    }


def _start(model: str, options: dict[str, Any]) -> Any:
    from vllm import LLM
    from vllm.config import VllmConfig

    if "speculative_config" in options:  # The CPU's runner ignores a draft, and `_describe_draft` loads it instead.
        VllmConfig._get_standalone_cpu_model_runner_unsupported_features = lambda _: []
    if importlib.util.find_spec("cutlass") is None:
        _route_without_cute_dsl()
    return LLM(model, skip_tokenizer_init=True, max_logprobs=-1, **options)


def _addresses(model: Any) -> dict[str, int]:
    return {name: parameter.data_ptr() for name, parameter in model.named_parameters()}


def _read_from_disk(worker: Any) -> None:
    worker.vllm_config.load_config.load_format = "auto"


def _reload(engine: Any, folder: str) -> None:
    """An engine that can sleep first drops its weights, and afterwards parks the new ones on the host and back."""
    sleeps, before = engine.model_config.enable_sleep_mode, engine.apply_model(_addresses)
    if sleeps:
        engine.sleep(level=2)
        engine.wake_up()
    if engine.llm_engine.vllm_config.load_config.load_format == "dummy":
        engine.collective_rpc(_read_from_disk)
    engine.collective_rpc("reload_weights", kwargs={"weights_path": folder})
    if sleeps:
        engine.sleep(level=1)
        engine.wake_up()
    if engine.apply_model(_addresses) != before:
        raise RuntimeError("the reload moved a parameter")


def _move_experts(model: Any) -> None:
    """Reverse the experts' order with the load balancer's own transfer, and the routers' rows to match.

    The CPU has no load balancer to choose the moves, or to make the ranks compare their layouts.
    """
    import torch
    from vllm.distributed import get_ep_group
    from vllm.distributed.eplb.eplb_communicator import TorchDistNcclEplbCommunicator
    from vllm.distributed.eplb.rebalance_execute import rearrange_expert_weights_inplace

    from moe_quant_plugin.layers.features.balancing import Balancer

    blocks, group, balancer = [layer.mlp for layer in model.model.layers], get_ep_group().cpu_group, Balancer()
    for block in blocks:
        balancer.agree("experts", "w2_", block.experts.routed_experts.quant_method.w2)
        block.gate.weight.data.copy_(block.gate.weight.flip(0))
    weights = [[rows.data for rows in block.experts.get_expert_weights()] for block in blocks]
    order = torch.arange(len(blocks[0].gate.weight)).repeat(len(blocks), 1)
    buffers, communicator = [torch.empty_like(rows) for rows in weights[0]], TorchDistNcclEplbCommunicator(group)
    rearrange_expert_weights_inplace(order, order.flip(1), weights, buffers, group, communicator)


def _describe_draft(worker: Any, x: list[list[float]]) -> dict[str, Any]:
    """Its methods, and the sum of its experts 2n and 2n + 1 for row n of x."""
    import torch
    from vllm.config import set_current_vllm_config
    from vllm.v1.worker.gpu.spec_decode.eagle.utils import load_eagle_model

    with set_current_vllm_config(worker.vllm_config), torch.inference_mode():
        is_cpu = worker.device.type == "cpu"  # whose runner would load no draft
        draft = load_eagle_model(worker.get_model(), worker.vllm_config) if is_cpu else worker.get_draft_model()
        (block,) = (layer.mtp_block for layer in draft.model.layers.values())
        experts, rows = block.mlp.experts.routed_experts, torch.tensor(x, dtype=torch.bfloat16, device=worker.device)
        ids = torch.arange(2 * len(x), dtype=torch.int32, device=worker.device).view(-1, 2)
        out = experts.forward_modular(rows, torch.ones_like(ids, dtype=torch.float32), ids)
    layers = block.self_attn.o_proj, experts
    return {"methods": [type(layer.quant_method).__name__ for layer in layers], "experts": out.tolist()}


def generate(
    model: str,
    prompt: list[int],
    options: dict[str, Any],
    plugins: str | None = None,
    adapter: str | None = None,
    reload: str | None = None,
    move_experts: bool = False,
    draft_input: list[list[float]] | None = None,
    batches: list[list[int]] = BATCHES,
) -> dict[str, Any]:
    """Each rank's description, and each request's logprobs: [position in the prompt, next token].

    A request is a prefix of the prompt. It is made to continue with the prompt's next token, so that its decode step
    has known logits too; vLLM reports logprobs from before that constraint.
    """
    if plugins is not None:
        os.environ["VLLM_PLUGINS"] = plugins
    from vllm import SamplingParams
    from vllm.lora.request import LoRARequest

    engine = _start(model, options)
    if reload:
        _reload(engine, reload)
    if move_experts:
        engine.apply_model(_move_experts)
    lora = LoRARequest("adapter", 1, adapter) if adapter else None
    vocabulary = engine.model_config.get_vocab_size()
    everything = {"logprobs": vocabulary, "prompt_logprobs": vocabulary, "detokenize": False, "ignore_eos": True}
    logprobs = []
    for lengths in batches:
        requests = [{"prompt_token_ids": prompt[:length]} for length in lengths]
        sampling = [
            SamplingParams(temperature=0, max_tokens=2, allowed_token_ids=[prompt[length]], **everything)
            for length in lengths
        ]
        for result in engine.generate(requests, sampling, lora_request=lora, use_tqdm=False):
            rows = [*result.prompt_logprobs[1:], *result.outputs[0].logprobs]
            logprobs.append([[row[token].logprob for token in range(vocabulary)] for row in rows])
    result = {"ranks": engine.apply_model(describe_rank), "logprobs": logprobs, "imported": _imported_modules()}
    if draft_input:
        result["ranks"][0]["draft"] = engine.collective_rpc(_describe_draft, args=(draft_input,))[0]
    return result


def _generate_as_rank(rank: int, port: int, results: Any, arguments: dict[str, Any]) -> None:
    place = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2"}
    os.environ.update(place, MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    results.send(generate(**arguments, batches=[[31, 7], [2], [5]] if rank else [[3], [16, 30], [1]]))


def generate_data_parallel(options: dict[str, Any], **arguments: Any) -> dict[str, Any]:
    """`generate` on two data-parallel ranks, each with requests of its own."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    arguments["options"] = options | {"data_parallel_size": 2, "distributed_executor_backend": "external_launcher"}
    context, pipes = multiprocessing.get_context("fork"), []
    for rank in range(2):
        ours, theirs = context.Pipe()
        context.Process(target=_generate_as_rank, args=(rank, port, theirs, arguments)).start()
        theirs.close()
        pipes.append(ours)
    first, second = (pipe.recv() for pipe in pipes)
    return {key: first[key] + second[key] for key in first}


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
