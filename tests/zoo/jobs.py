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
        verdict = f"raises {refusal!r}" if refusal else "raises nothing"
        # Not every exception can be sent to another process. The cause travels as text.
        raise RuntimeError(
            f"{quantized} does not load: {error!r}\nWithout the plugin, vLLM's loader {verdict}"
        ) from error
    result = compare(model, plain, ZOO[name])
    loading.take_over_plain_layers(plain)
    return result


def write_plain(name, folder):
    return checkpoints.write_plain(ZOO[name], folder)


def compare_quantized_on_load(name, folder, ignore, rank, ranks):
    """The checkpoint is its own twin."""
    option = {"linear": "mxfp8", "moe": "mxfp8", "ignore": ignore}
    model = loading.load(ZOO[name], folder, rank=rank, ranks=ranks, quantization_config=option, **loading.PLUGIN)
    return compare(model, loading.load(ZOO[name], folder, rank=rank, ranks=ranks), ZOO[name])


def compare_with_plain_layer(name, quantized, twin, layer):
    """As if the plugin had dequantized this linear layer and left it to vLLM."""
    model = loading.load(ZOO[name], quantized, rank=0, ranks=1, **loading.PLUGIN)
    plain = loading.load(ZOO[name], twin, rank=0, ranks=1)
    replacement = plain.get_submodule(layer)
    replacement.quant_config = model.get_submodule(layer).quant_config
    model.set_submodule(layer, replacement)
    return compare(model, plain, ZOO[name])


def list_architectures():
    """The MoE architectures of vLLM's registry, and all of them."""
    return registry.moe_architectures(), set(ModelRegistry.get_supported_archs())
