"""The commands start from an empty kernel cache and no bundle."""

import pytest

from moe_quant_plugin.runtime import cache


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_QUANT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "BUNDLE", tmp_path / "cubins")
    return tmp_path / "cache"
