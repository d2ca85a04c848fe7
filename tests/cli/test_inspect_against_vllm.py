"""`moe-quant inspect` cannot afford to import vLLM, so it repeats a few of its rules. These hold the two together."""

from types import SimpleNamespace

import pytest
import torch
from vllm.config import CacheConfig, ModelConfig
from vllm.distributed.utils import get_pp_indices
from vllm.engine import arg_utils
from vllm.model_executor.layers.fused_moe.expert_map_manager import determine_expert_map
from vllm.model_executor.models import registry as vllm_registry
from vllm.transformers_utils.model_arch_config_convertor import ModelArchConfigConvertorBase
from vllm.usage.usage_lib import UsageContext
from vllm.v1.kv_cache_interface import AttentionSpec, MLAAttentionSpec
from vllm.v1.worker.extensible_kv_cache import measure_kv_cache_bytes

from loading.stored_forms import checkpoint_of
from moe_quant_plugin.cli.inspect import reserve
from moe_quant_plugin.cli.inspect.kv_cache import KvCache
from moe_quant_plugin.cli.inspect.model import Model
from moe_quant_plugin.cli.inspect.products import PRODUCTS
from moe_quant_plugin.cli.inspect.registry import read_registry
from moe_quant_plugin.cli.inspect.reserve import GIB
from moe_quant_plugin.cli.inspect.weights import stage_blocks
from moe_quant_plugin.testing import models


def test_the_registry_read_as_source_is_the_one_that_vllm_imports():
    assert read_registry() == (set(vllm_registry._VLLM_MODELS), vllm_registry._PREVIOUSLY_SUPPORTED_MODELS)


@pytest.mark.parametrize("stages", [1, 2, 3, 4, 8, 9, 61])
def test_pipeline_stages(stages):
    assert stage_blocks(61, stages) == [range(*get_pp_indices(61, stage, stages)) for stage in range(stages)]


def test_each_ranks_experts():
    counts = Model(checkpoint_of({}), 8).local_experts("experts", 60)
    assert counts == [determine_expert_map(8, rank, 60)[0] for rank in range(8)]


def test_each_cards_default_batch(monkeypatch):
    for product in PRODUCTS:
        platform = arg_utils.current_platform
        monkeypatch.setattr(platform, "get_device_total_memory", lambda product=product: product.mib * 2**20)
        monkeypatch.setattr(platform, "get_device_name", lambda product=product: product.name)
        monkeypatch.setattr(platform, "is_cpu", lambda: False)
        defaults = arg_utils.EngineArgs.get_batch_defaults(1)
        expected = tuple(default[UsageContext.OPENAI_API_SERVER] for default in defaults)
        assert reserve.default_batch(product.mib * 2**20, product.arch) == expected, product


@pytest.mark.parametrize("peak", [GIB // 4, 4 * GIB])
def test_the_kv_cache_gets_all_free_memory_but_the_peak_and_a_margin(peak):
    total, free = 80 * GIB, 50 * GIB
    share = CacheConfig(enable_extensible_kv_cache=True).resolved_gpu_memory_utilization
    assert free - reserve.kept_free(peak) == measure_kv_cache_bytes(
        init_free_memory=total,
        free_memory=free,
        committed_bytes=0,
        requested_memory=int(share * total),
        transient_peak_bytes=peak,
    )


@pytest.mark.parametrize("ranks", [1, 4])
@pytest.mark.parametrize("architecture", models.ARCHITECTURES)
def test_the_bytes_of_a_token_in_one_layer(architecture, ranks):
    from transformers import AutoConfig

    config = AutoConfig.for_model(architecture, **(models._COMMON | models.ARCHITECTURES[architecture]))
    sizes = ModelArchConfigConvertorBase(config, config)
    model_config = SimpleNamespace(
        use_mla=sizes.is_deepseek_mla(),
        model_arch_config=SimpleNamespace(total_num_kv_heads=sizes.get_total_num_kv_heads()),
    )
    spec = (MLAAttentionSpec if model_config.use_mla else AttentionSpec)(
        block_size=64,
        num_kv_heads=ModelConfig.get_num_kv_heads(model_config, SimpleNamespace(tensor_parallel_size=ranks)),
        head_size=sizes.get_head_size(),
        dtype=torch.bfloat16,
    )
    cache = KvCache(Model(checkpoint_of({}, **config.to_dict()), ranks), itemsize=2)
    assert 64 * cache.token_bytes == spec.page_size_bytes


def test_a_checkpoint_that_declares_an_fp8_cache_halves_it():
    sizes = {"hidden_size": 256, "num_attention_heads": 4, "num_hidden_layers": 1}
    plain = {"quant_method": "modelopt", "quant_algo": "FP8"}
    scheme = {"type": "float", "num_bits": 8, "dynamic": False}
    configs = (plain, plain | {"kv_cache_quant_algo": "FP8"}, plain | {"kv_cache_scheme": scheme})
    caches = [KvCache(Model(checkpoint_of(config, **sizes), 1), itemsize=2) for config in configs]
    assert [cache.token_bytes for cache in caches] == [1024, 512, 512]
