"""A small case of each kernel, run again under AddressSanitizer on the host and under compute-sanitizer on a GPU.

The latter also takes the first cases of the sweep.
"""

import os
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from grouped_runs import check_contiguous, check_masked
from host import run_sanitized
from kernel_runs import (
    FP8_MOE_TILES,
    GROUPED_TILES,
    INT8_TILES,
    MMA_SYNC,
    SKINNY,
    SKINNY_LINEAR,
    SMALL,
    SPLIT_TILES,
    WGMMA,
    Layer,
    check_random_linear,
    randn,
    route,
    run_linear,
)
from matrices import BF16, FP16, FP32, Scheme
from moe_quant_plugin import ops
from moe_quant_plugin.formats import marlin
from moe_quant_plugin.kernels import plain_gemm
from moe_quant_plugin.kernels.mainloops.marlin import MarlinTile
from moe_quant_plugin.kernels.mainloops.wgmma import RsTile, SsTile
from moe_quant_plugin.kernels.routers import RoutingRule, Scoring
from moe_quant_plugin.ops import launches
from moe_quant_plugin.ops.routing import top_k
from test_plain_gemm_kernels import check_plain_gemm

MXFP4 = Scheme("mxfp4", BF16, 32)
FP8_BLOCKS = Scheme("fp8", BF16, 128, scale_dtype=FP32, block_rows=128)
SS = SsTile(block_n=256)
GPTQ = Scheme("int4", FP16, 128)
CASES = f"{__file__}::test_small_case"
SWEEP = f"{Path(__file__).with_name('test_sweep.py')}::test_on_a_gpu"


def moe(scheme, **plan):
    def run(device):
        weights, ids = route(9, 3, 2)
        ids[2] = -1
        Layer.random(scheme, 3, 200, 136, has_bias=True).check(device, weights, ids, **plan)

    return run


def dynamic_moe(device):
    device.card = replace(device.card, sms=2)
    moe(GPTQ, tile=RsTile(block_m=32, block_n=256, warpgroups_n=4, warpgroups_k=1, m_step=16))(device)


def overlapping_moe(device, tile, experts):
    """A wgmma tile's M blocks are early only in whole bands."""
    device.card = replace(device.card, sms=2)
    Layer.random(GPTQ, experts, 136, 72).check(device, *route(20, experts, 4), tile=tile)


def plain(tile):
    return lambda device: check_plain_gemm(device, 5, 23, 2056, FP16, tile, has_bias=True)


def cuda_cores(device):
    packed = ops.pack(Scheme("fp8", FP16, 128, offset=24).random(1, 70, 2600)[0], FP16, cuda_core_gemm="on")
    assert run_linear(device, device.copy(randn(3, 2600, dtype=FP16)), packed).isfinite().all()


def fp8_moe(device, scheme=MXFP4, tile=FP8_MOE_TILES[0], tokens=9, columns=320):
    layer = Layer.random(scheme, 3, columns, 160, activations="fp8")
    x = layer.w13[1].new_ones(tokens, columns, dtype=BF16)
    assert layer.run(device, x, *route(tokens, 3, 2), tile=tile).isfinite().all()


def fp8_linear(device, scheme, tile):
    packed = ops.pack(scheme.random(1, 300, 384)[0], scheme.dtype, activations="fp8")
    assert run_linear(device, device.copy(randn(150, 384, dtype=scheme.dtype)), packed, tile=tile).isfinite().all()


def int8_moe(device):
    layer = Layer.random(Scheme("int4", FP16, 128, zeros=True, offset=64), 3, 200, 136, activations="int8")
    x = layer.w13[1].new_ones(9, 200, dtype=FP16)
    assert layer.run(device, x, *route(9, 3, 2), tile=INT8_TILES[0]).isfinite().all()


def repack(device):
    layer = Layer.random(GPTQ, 2, 192, 40)
    codes, layout = layer.w13[0].codes, layer.pack()[0].layout
    assert launches.repack(device, device.copy(codes), layout).cpu().equal(marlin.pack_codes(codes, layout))


def router(device):
    softmax, logits = RoutingRule(experts=70, top_k=3, renormalizes=True), device.copy(randn(5, 70, dtype=BF16))
    grouped = softmax._replace(scoring=Scoring.SIGMOID_BY_TANH, has_bias=True, groups=5, kept_groups=2)
    device.load([softmax.kernel, grouped.kernel])
    assert top_k(device, logits, softmax)[0].isfinite().all()
    assert top_k(device, logits, grouped, bias=device.copy(randn(70, dtype=FP32)))[0].isfinite().all()


SMALL_CASES = {
    "marlin linear": lambda device: check_random_linear(device, GPTQ, 11, 70, 1352, tile=SMALL, has_bias=True),
    "wgmma linear": lambda device: check_random_linear(
        device, GPTQ, 35, 70, 1992, tile=RsTile(block_m=32, block_n=64, warpgroups_n=1, warpgroups_k=4, m_step=16)
    ),
    "split linear": lambda device: check_random_linear(device, GPTQ, 35, 70, 968, tile=SPLIT_TILES[0], part_chunks=6),
    "router": router,
    "router gemm": plain(plain_gemm.CUDA_CORE_TILES[-1]),
    "plain linear": plain(plain_gemm.MMA_TILES[-1]),
    "skinny linear": lambda device: check_random_linear(device, GPTQ, 3, 70, 1352, tile=SKINNY_LINEAR, has_bias=True),
    "skinny moe": moe(GPTQ, tile=SKINNY),
    "overlapping mma_sync moe": partial(overlapping_moe, tile=MMA_SYNC, experts=4),
    "overlapping wgmma moe": partial(overlapping_moe, tile=WGMMA, experts=15),
    "unsorted moe": moe(Scheme("int4", FP16, 128, shuffled=True), tile=SMALL),
    "sorted moe": moe(GPTQ, tile=SMALL, sorts=True),
    "large tile": moe(
        GPTQ, tile=MarlinTile(block_m=32, block_n=128, block_k=128, warps_m=1, warps_n=4, warps_k=2, stages=4)
    ),
    "int8 moe": int8_moe,
    "wgmma moe": moe(GPTQ, tile=WGMMA),
    "dynamic moe": dynamic_moe,
    "mxfp4 moe": fp8_moe,
    "mxfp4 moe in spans": partial(fp8_moe, tile=FP8_MOE_TILES[-1], tokens=110, columns=640),
    "fp8 moe": partial(fp8_moe, scheme=FP8_BLOCKS, tile=SS),
    "fp8 linear": partial(fp8_linear, scheme=FP8_BLOCKS, tile=SS),
    "int4 by chunks": partial(
        fp8_linear, scheme=GPTQ, tile=RsTile(block_m=256, block_n=128, warpgroups_n=2, warpgroups_k=1, m_step=128)
    ),
    "cuda cores": cuda_cores,
    "contiguous": lambda device: check_contiguous(device, route(40, 3, 1)[1][:, 0], "e8m0", 70, 256, GROUPED_TILES[0]),
    "masked": lambda device: check_masked(device, "fp32", GROUPED_TILES[0]),
    "repack": repack,
}


@pytest.mark.parametrize("case", SMALL_CASES)
def test_small_case(device, case):
    SMALL_CASES[case](device)


def test_under_address_sanitizer():
    result = run_sanitized(CASES, "-m", "not gpu", "-k", "host or large or unsorted")
    assert result.returncode == 0, result.stdout
    assert f"{len(SMALL_CASES) + 2} passed" in result.stdout


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer, from the CUDA toolkit")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_under_compute_sanitizer(tool):
    ours = "regex=marlin_|skinny_|mma_|cuda_cores_|sort_[sa]|quant_per_|reduce_partials|gather_col|repack_|route_"
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "9", "--kernel-name", ours]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    environment |= {"MOE_QUANT_TEST_SANITIZER": tool, "MOE_QUANT_SWEEP_CASES": "30"}
    result = subprocess.run(
        [*command, sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "gpu", CASES, SWEEP],
        cwd=Path(__file__).parents[2],
        env=environment | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert result.returncode == 0, result.stdout[:20000]
    assert " passed" in result.stdout
