"""What NVRTC's refusals look like, and the report of registers and spills."""

from dataclasses import make_dataclass, replace
from pathlib import Path

import pytest

from moe_quant_plugin.kernels.structs import I32, Pointer, StructLayout, layout_of
from moe_quant_plugin.runtime import compiler
from moe_quant_plugin.runtime.compiler import Compiled, CompileError, compile_all, compile_kernel
from probes import probe

STEP = probe("Step", 256)


def twin(**members: object) -> StructLayout:
    return layout_of(make_dataclass("Twin", list(members.items())))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"threads": 128}, 'failed with "threads"'),
        ({"shared_bytes": 16}, 'failed with "shared memory"'),
        ({"params": twin(input=Pointer, out=Pointer, more=I32)}, 'failed with "parameters"'),
        ({"params": twin(out=Pointer, input=Pointer)}, 'failed with "out"'),
        ({"params": twin(input=I32, out=Pointer)}, 'failed with "input"'),
        ({"params": twin(source=Pointer, out=Pointer)}, 'has no member "source"'),
        ({"body": "Missing"}, '"Missing" is undefined'),
        ({"header": "kernels/missing.cuh"}, "kernels/missing.cuh"),
    ],
)
def test_a_refusal_names_the_kernel_and_is_not_cached(cache_folder: Path, changes: dict, message: str) -> None:
    with pytest.raises(CompileError, match=f"(?s)failed on probe_Step for sm90.*{message}"):
        compile_all([replace(STEP, **changes)], 90)
    assert not cache_folder.exists()


def test_a_target_that_nvrtc_lacks() -> None:
    with pytest.raises(CompileError, match=r"cannot compile for sm70, only for .*sm90"):
        compile_kernel(STEP, 70)


def test_missing_nvrtc_says_what_to_install(monkeypatch: pytest.MonkeyPatch) -> None:
    def missing(name: str) -> None:
        raise RuntimeError(f"no library {name}")

    monkeypatch.setattr(compiler, "load_nvidia_dynamic_lib", missing)
    compiler.compiler_version.cache_clear()
    with pytest.raises(CompileError, match=r"pip install.*nvidia-cuda-nvrtc"):
        compile_all([STEP], 90)


def test_spills_are_reported_even_from_the_cache() -> None:
    roomy = probe("Hoard", 256, header="mistakes.cuh")
    cramped = replace(roomy, name="cramped", min_blocks=8)
    for _ in range(2):
        fits, spills = (result.resources for result in compile_all([roomy, cramped], 90).values())
        assert fits.registers > 64
        assert (fits.spill_bytes, fits.stack_bytes) == (0, 0)
        assert spills.registers == 32
        assert spills.spill_bytes > 0


def test_a_log_without_a_report_does_not_pass_for_no_spills() -> None:
    with pytest.raises(ValueError, match="no report of registers"):
        _ = Compiled(b"", "").resources


@pytest.mark.parametrize("arch", [75, 80, 86, 89])
def test_an_emulated_build_is_the_older_cards_code_for_the_newer_gpu(tmp_path: Path, arch: int) -> None:
    header = tmp_path / "only.cuh"
    header.write_text(f'#include "{STEP.header}"\nstatic_assert(__CUDA_ARCH__ == {arch}0, "another card");')
    kernel = replace(STEP, header=str(header))
    compiled = compile_kernel(kernel, arch, runs_on=90)
    assert compiled.cubin.startswith(b"\x7fELF")
    assert "entry function 'probe_Step' for 'sm_90'" in compiled.log
    with pytest.raises(CompileError, match="another card"):
        compile_kernel(kernel, 90)


@pytest.mark.parametrize("arch", [80, 86, 89, 90, 100, 120])
def test_primitives_assemble_for_each_target(arch: int) -> None:
    kernels = [probe("Pipeline", 64, 3072), probe("Product<BF16, 64>"), probe("PairArithmetic<BF16>", 256), STEP]
    for name, compiled in compile_all(kernels, arch).items():
        assert f"entry function '{name}' for 'sm_{arch}" in compiled.log
        assert "warning" not in compiled.log
