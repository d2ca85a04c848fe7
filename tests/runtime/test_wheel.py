"""What a wheel holds, with and without TORCH_CUDA_ARCH_LIST."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from moe_quant_plugin.cli.build import targets
from moe_quant_plugin.kernels import auxiliary
from moe_quant_plugin.runtime import cache, compiler

ROOT = Path(__file__).parents[2]
PRESET = "7.5 8.0 8.6 9.0 10.0 12.0+PTX"
WITHOUT_TORCH = "sys.modules.update(torch=None, cuda=None, vllm=None)"
ONE_KERNEL = (
    "from moe_quant_plugin.cli.build import bundle; bundle.bundled_kernels = lambda card: {bundle.auxiliary.GATHER}"
)


def run_backend(folder, arch_list, *statements):
    """Runs Python beside the build backend, as pip does."""
    script = "\n".join(["import sys, build_backend as backend", *statements])
    environment = os.environ | {targets.VARIABLE: arch_list, targets.LONG_LISTS: "", "PYTHONPATH": ""}
    return subprocess.run([sys.executable, "-c", script], cwd=folder, env=environment, capture_output=True, text=True)


def build_wheel(folder, arch_list, preparation):
    result = run_backend(folder, arch_list, preparation, "backend.build_wheel('dist')")
    assert result.returncode == 0, result.stderr
    (wheel,) = folder.glob("dist/*.whl")
    return zipfile.ZipFile(wheel), result.stderr


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """An unpacked source distribution, so that what it lacks shows too."""
    folder = tmp_path_factory.mktemp("source")
    shutil.copytree(ROOT / "moe_quant_plugin", folder / "moe_quant_plugin", ignore=shutil.ignore_patterns("*.pyc"))
    for name in ("setup.py", "pyproject.toml", "MANIFEST.in", "README.md", "build_backend.py"):
        shutil.copy(ROOT / name, folder)
    result = run_backend(folder, "9.0", WITHOUT_TORCH, "backend.build_sdist('dist')")
    assert result.returncode == 0, result.stderr
    shutil.unpack_archive(next(folder.glob("dist/*")), folder / "unpacked")
    return next(folder.glob("unpacked/*"))


def test_a_wheel_has_the_whole_package_and_kernels_only_on_request(source, tmp_path, monkeypatch, cache_folder):
    wheel, warnings = build_wheel(source, "7.0 8.0;9.0a+PTX", ONE_KERNEL)
    assert "no kernels are bundled for 7.0" in warnings
    wheel.extractall(tmp_path)
    monkeypatch.setattr(cache, "BUNDLE", tmp_path / cache.BUNDLE.relative_to(ROOT))
    assert sorted(os.listdir(cache.BUNDLE)) == ["sm80", "sm90"]
    monkeypatch.setattr(compiler, "_compile", lambda *_: pytest.fail("a bundled kernel was compiled"))
    monkeypatch.setattr(compiler, "compiler_version", lambda: "13.99+1")
    cubins = {compiler.compile_all([auxiliary.GATHER], arch, arch)[auxiliary.GATHER.name].cubin for arch in (80, 90)}
    assert [cubin[:4] for cubin in cubins] == [b"\x7fELF"] * 2
    assert not cache_folder.exists()

    # The same folder again, in a container: nothing is compiled, and the last build's kernels do not come along.
    wheel, warnings = build_wheel(source, PRESET, WITHOUT_TORCH)
    assert "no kernels are bundled and they compile as a model loads. To bundle them, list at most 3" in warnings
    files = (path for path in (ROOT / "moe_quant_plugin").rglob("*") if path.is_file() and path.suffix != ".pyc")
    metadata = {name for name in wheel.namelist() if name.startswith("moe_quant_plugin-")}
    assert set(wheel.namelist()) - metadata == {str(path.relative_to(ROOT)) for path in files}
    entry_points = wheel.read(next(name for name in metadata if name.endswith("entry_points.txt"))).decode()
    assert "[vllm.general_plugins]\nmoe_quant = moe_quant_plugin.plugin:register" in entry_points
    assert "moe-quant = moe_quant_plugin.cli:main" in entry_points


def test_only_a_wheel_with_kernels_asks_for_torch_and_says_so_if_it_is_missing(source):
    result = run_backend(
        source,
        "9.0",
        WITHOUT_TORCH,
        "import os",
        "backend.build_meta.get_requires_for_build_wheel = lambda _: []",
        "asks = lambda hook: any('torch' in r for r in hook()) + any('nvrtc' in r for r in hook())",
        "found = [asks(backend.get_requires_for_build_wheel), asks(backend.get_requires_for_build_editable)]",
        f"os.environ['{targets.VARIABLE}'] = '7.0'",
        "print('asked for', found, asks(backend.get_requires_for_build_wheel))",
        f"os.environ['{targets.VARIABLE}'] = '9.0'",
        "backend.build_wheel('failed')",
    )
    assert "asked for [2, 0] 0" in result.stdout
    assert result.returncode == 1
    assert "TORCH_CUDA_ARCH_LIST= pip install" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("text", "archs", "skipped"),
    [
        ("", [], []),
        ("7.0 8.0;9.0a+PTX", [80, 90], ["7.0"]),
        (" 7.5, 8.7;;9.0 9.0a 10.0f 12.1a 13.0+PTX ", [75, 87, 90, 100, 121], ["13.0+PTX"]),
        ('"Volta;Ampere;Hopper+PTX"', [80, 86, 90], ["Volta"]),
        ("native", [], ["native"]),
    ],
)
def test_the_forms_of_the_list(monkeypatch, text, archs, skipped):
    monkeypatch.setenv(targets.VARIABLE, text)
    monkeypatch.setenv(targets.LONG_LISTS, "1")
    assert targets.requested() == (archs, skipped)


def test_a_long_list_counts_only_on_request(monkeypatch):
    monkeypatch.delenv(targets.LONG_LISTS, raising=False)
    for text, archs in (("8.0;9.0", [80, 90]), ("8.0 8.9 9.0", [80, 89, 90]), ("7.0 8.0 8.9 9.0", []), (PRESET, [])):
        monkeypatch.setenv(targets.VARIABLE, text)
        assert targets.requested() == (archs, [])
    monkeypatch.setenv(targets.LONG_LISTS, "yes")
    with pytest.raises(ValueError, match="MOE_QUANT_BUNDLE_LONG_LIST is 'yes'; set it to 1 or 0"):
        targets.requested()


@pytest.mark.parametrize("entry", ["90", "sm_90", "9.0b"])
def test_a_mistyped_entry_is_refused(monkeypatch, entry):
    monkeypatch.setenv(targets.VARIABLE, f"8.0 {entry}")
    with pytest.raises(ValueError, match=f"TORCH_CUDA_ARCH_LIST has '{entry}'"):
        targets.requested()
