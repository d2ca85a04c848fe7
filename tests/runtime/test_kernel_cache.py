"""The cubin cache: races, damage, folders that refuse writes, and what its keys depend on."""

import errno
import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import pytest

from moe_quant_plugin.kernels.kernel import Kernel
from moe_quant_plugin.kernels.params import StoreParams
from moe_quant_plugin.kernels.structs import layout_of
from moe_quant_plugin.runtime import cache, compiler

# An entry repeats its writer's letter. Once one is in place, no reader may ever miss or see a mixture.
RACER = """
import sys
from moe_quant_plugin.runtime import cache
print(flush=True)
sys.stdin.read()
for _ in range(60):
    cache.write("shared", sys.argv[1].encode() * 200_000)
    entry = cache.read("shared")
    assert entry is not None and entry == entry[:1] * 200_000
"""
OUTER = """
#include "ptx/thread.cuh"
#include "{inner}"
template <int kAdded>
struct Write {{
  struct Params {{ int* out; }};
  static constexpr int kThreads = 32, kSmemBytes = 0;
  static MQ_DEVICE void run(const Params& p) {{ *p.out = kValue + kAdded; }}
}};
"""


@pytest.fixture
def kernel(tmp_path: Path) -> Kernel:
    (tmp_path / "inner.cuh").write_text("constexpr int kValue = 1;")
    (tmp_path / "outer.cuh").write_text(OUTER.format(inner=tmp_path / "inner.cuh"))
    return Kernel(
        name="write", header=str(tmp_path / "outer.cuh"), body="Write<0>", threads=32, params=layout_of(StoreParams)
    )


@pytest.fixture
def compilations(monkeypatch: pytest.MonkeyPatch) -> list[str]:
    """The name of each kernel that reaches NVRTC."""
    names, compile_one = [], compiler._compile

    def counted(kernel: Kernel, headers: dict[str, str], *target: int) -> compiler.Compiled:
        names.append(kernel.name)
        return compile_one(kernel, headers, *target)

    monkeypatch.setattr(compiler, "_compile", counted)
    return names


def build(kernel: Kernel, arch: int = 90) -> compiler.Compiled:
    return compiler.compile_all([kernel], arch)[kernel.name]


def test_a_second_start_compiles_only_what_is_new(kernel: Kernel, compilations: list[str]) -> None:
    first, other = build(kernel), replace(kernel, name="other")
    both = compiler.compile_all([kernel, other, other], 90)
    assert both["write"] == first
    assert b"other" in both["other"].cubin
    assert compilations == ["write", "other"]


def test_racing_processes_never_see_half_an_entry(cache_folder: Path) -> None:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    root = Path(cache.__file__).parents[2]
    racers = [subprocess.Popen([sys.executable, "-c", RACER, letter], cwd=root, **pipes) for letter in "abcd"]
    for racer in racers:
        racer.stdout.readline()
    for racer in racers:
        racer.stdin.close()
    for racer in racers:
        with racer:
            assert (racer.stderr.read(), racer.wait()) == (b"", 0)
    assert os.listdir(cache_folder) == ["shared"]


DAMAGE = {
    "empty": lambda entry: b"",
    "cut in the checksum": lambda entry: entry[:20],
    "cut at the end": lambda entry: entry[:-1],
    "one bit flipped": lambda entry: entry[:-99] + bytes([entry[-99] ^ 1]) + entry[-98:],
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_entry_is_compiled_again_and_mended(
    kernel: Kernel, compilations: list[str], cache_folder: Path, damage: Callable[[bytes], bytes]
) -> None:
    cubin = build(kernel).cubin
    (entry,) = cache_folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert build(kernel).cubin == build(kernel).cubin == cubin
    assert len(compilations) == 2


def test_an_entry_under_another_name_is_not_trusted(cache_folder: Path) -> None:
    cache.write("one", b"code")
    (cache_folder / "one").rename(cache_folder / "two")
    assert cache.read("two") is None


@pytest.mark.parametrize("code", [errno.EROFS, errno.EACCES, errno.ENOSPC], ids=errno.errorcode.get)
def test_a_folder_that_refuses_writes_still_serves_and_warns_once(
    kernel: Kernel,
    compilations: list[str],
    cache_folder: Path,
    monkeypatch: pytest.MonkeyPatch,
    caplog: pytest.LogCaptureFixture,
    code: int,
) -> None:
    def refuse(path: Path, content: bytes) -> None:  # permissions would not stop root
        if code == errno.ENOSPC:
            path.touch()
        raise OSError(code, os.strerror(code))

    build(kernel)
    monkeypatch.setattr(Path, "write_bytes", refuse)
    compiled = compiler.compile_all([kernel, replace(kernel, name="one"), replace(kernel, name="two")], 90)
    assert all(result.cubin.startswith(b"\x7fELF") for result in compiled.values())
    assert sorted(compilations) == ["one", "two", "write"]
    assert len(os.listdir(cache_folder)) == 1
    (warning,) = caplog.messages
    assert os.strerror(code) in warning
    assert "MOE_QUANT_CACHE_DIR" in warning


def test_a_folder_that_cannot_be_made(kernel: Kernel, cache_folder: Path, caplog: pytest.LogCaptureFixture) -> None:
    cache_folder.write_text("a file is in the way")
    assert build(kernel).cubin.startswith(b"\x7fELF")
    assert f"Cannot write to the kernel cache {cache_folder}" in caplog.text


@pytest.mark.parametrize("change", ["body", "nested header", "target", "options", "compiler"])
def test_a_change_misses_the_cache(
    kernel: Kernel, compilations: list[str], tmp_path: Path, monkeypatch: pytest.MonkeyPatch, change: str
) -> None:
    before, options = build(kernel), compiler.options
    if change == "body":
        kernel = replace(kernel, body="Write<1>")
    elif change == "nested header":
        (tmp_path / "inner.cuh").write_text("constexpr int kValue = 2;")
    elif change == "options":
        monkeypatch.setattr(compiler, "options", lambda arch: [*options(arch), "-lineinfo"])
    elif change == "compiler":
        monkeypatch.setattr(compiler, "compiler_version", lambda: "13.99+1")
    after = build(kernel, 80 if change == "target" else 90)
    assert len(compilations) == 2
    assert (after.cubin == before.cubin) == (change == "compiler")


def test_an_emulated_build_has_an_entry_of_its_own(kernel: Kernel, compilations: list[str]) -> None:
    targets = [(75,), (90,), (75, 90), (75, 89), (80, 90)]
    assert len({compiler.compile_all([kernel], *target)["write"].cubin for target in targets * 2}) == len(targets)
    assert compiler.compile_all([kernel], 90, 90)["write"] == build(kernel)
    assert len(compilations) == len(targets)


def test_a_ready_made_kernel_outlives_the_compiler_but_not_its_source(
    kernel: Kernel, compilations: list[str], cache_folder: Path, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    cubin, other = build(kernel).cubin, replace(kernel, name="other")
    assert list(compiler.precompile([kernel, other], 90, cache_folder)) == [False, True]
    monkeypatch.setattr(compiler, "compiler_version", lambda: "13.99+1")
    assert build(kernel).cubin == cubin
    assert build(other).resources.registers > 0
    assert compilations == ["write", "other"]
    (tmp_path / "inner.cuh").write_text("constexpr int kValue = 2;")
    assert build(kernel).cubin != cubin


def test_only_a_compilation_is_logged(kernel: Kernel, monkeypatch: pytest.MonkeyPatch) -> None:
    lines = []
    monkeypatch.setattr(compiler._logger, "info", lambda text, *values: lines.append(text % values))
    assert build(kernel) == build(kernel)
    assert [line.split(" in ")[0] for line in lines] == ["moe_quant: compiled 1 kernels for sm90"]


def test_where_the_cache_lies(monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> None:
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    monkeypatch.setenv("MOE_QUANT_CACHE_DIR", "~/kernels")
    assert cache.folder() == tmp_path / "kernels"
    monkeypatch.setenv("MOE_QUANT_CACHE_DIR", "")
    assert cache.folder() == tmp_path / "xdg" / "moe-quant-plugin"
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert cache.folder() == tmp_path / ".cache" / "moe-quant-plugin"
