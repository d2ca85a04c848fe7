"""What the tests ask of the zoo's process. These only observe; the tests judge."""

from vllm import ModelRegistry

from zoo import checkpoints, loading, registry
from zoo.catalog import ZOO
from zoo.compare import compare


def write(name, kind, folder):
    """The folders of the checkpoint and of its twin."""
    return checkpoints.write_pair(ZOO[name], ZOO[name].schemes[kind], folder)


def compare_rank(name, quantized, twin, rank, ranks):
    plain = loading.load(ZOO[name], twin, rank=rank, ranks=ranks)
    try:
        model = loading.load(ZOO[name], quantized, rank=rank, ranks=ranks, **loading.PLUGIN)
    except Exception as error:
        refusal = loading.stock_refusal(ZOO[name], quantized, rank=rank, ranks=ranks)
        verdict = f"fails too: {refusal!r}" if refusal else "takes this checkpoint"
        # Not every exception can be sent to another process. The cause travels as text.
        raise RuntimeError(
            f"{quantized} does not load: {error!r}\nWithout the plugin, vLLM's loader {verdict}"
        ) from error
    return compare(model, plain)


def list_architectures():
    """The MoE architectures of vLLM's registry, and all of them."""
    return registry.moe_architectures(), set(ModelRegistry.get_supported_archs())
