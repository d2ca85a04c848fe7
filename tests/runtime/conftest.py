"""Every test of the runtime starts from an empty kernel cache of its own."""

from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def cache_folder(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Path:
    monkeypatch.setenv("MOE_QUANT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"
