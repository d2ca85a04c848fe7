"""Load one rank's model as vLLM's worker does, with no engine around it."""

import contextlib
from unittest import mock

import torch
from vllm import EngineArgs
from vllm.config import set_current_vllm_config
from vllm.distributed import get_ep_group, get_tp_group
from vllm.model_executor.layers.utils import cuda_unquantized_gemm
from vllm.model_executor.model_loader import get_model_loader
from vllm.utils.torch_utils import set_default_torch_dtype

from moe_quant_plugin.kernels.cards import ARCHITECTURES
from moe_quant_plugin.layers import plain
from moe_quant_plugin.settings import NAME

PLUGIN = {"quantization": NAME, "additional_config": {NAME: {"activations": "16bit", "fallback": "never"}}}
_ENGINE = {
    "skip_tokenizer_init": True,
    "trust_remote_code": True,  # The only such code is remote_config.py.
    "max_model_len": 64,
    "enforce_eager": True,
    "enable_prefix_caching": False,
}


@contextlib.contextmanager
def _as_rank(architecture, folder, *, rank, ranks, **options):
    options = _ENGINE | architecture.engine | options
    config = EngineArgs(model=str(folder), tensor_parallel_size=ranks, **options).create_engine_config()
    with set_current_vllm_config(config), contextlib.ExitStack() as patches:
        for group in (get_tp_group(), get_ep_group()):
            patches.enter_context(mock.patch.multiple(group, rank_in_group=rank, world_size=ranks))
        for target, stand_in in architecture.stand_ins.items():
            patches.enter_context(mock.patch(target, stand_in))
        yield config, get_model_loader(config.load_config)


def load(architecture, folder, *, rank, ranks, **options):
    with _as_rank(architecture, folder, rank=rank, ranks=ranks, **options) as (config, loader):
        return loader.load_model(config, config.model_config)


def build_empty(architecture, folder):
    """The whole model, with its weights not loaded."""
    with _as_rank(architecture, folder, rank=0, ranks=1) as (config, loader), set_default_torch_dtype(torch.bfloat16):
        return loader.create_model(config, config.model_config)


def take_over_plain_layers(model):
    """What a load does only on Hopper. It must not stumble over any model's kinds of linear layer."""
    device = mock.Mock(card=ARCHITECTURES[90].card)
    with mock.patch.object(plain, "gpu", lambda _: device), mock.patch.object(torch.cuda, "current_device"):
        for _, layer in plain.linear_layers(model, device.card.arch):
            if hasattr(getattr(layer, "quant_method", None), "_gemm_impl"):
                layer.quant_method._gemm_impl = cuda_unquantized_gemm
            plain.take_over(layer)


def stock_refusal(architecture, folder, *, rank, ranks):
    """What vLLM without the plugin raises while it reads a quantized checkpoint, or None.

    It skips the choice of kernels where it can. Some integer schemes choose one anyway, and may find none for a CPU.
    """
    from vllm.model_executor.layers.quantization.online.requantization import skip_checkpoint_backend_selection

    try:
        with (
            _as_rank(architecture, folder, rank=rank, ranks=ranks) as (config, loader),
            set_default_torch_dtype(torch.bfloat16),
            skip_checkpoint_backend_selection(),
        ):
            loader.load_weights(loader.create_model(config, config.model_config), config.model_config)
    except Exception as error:
        return error
    return None
