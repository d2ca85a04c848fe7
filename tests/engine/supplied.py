"""The subfolders of the folder that MOE_QUANT_TEST_CHECKPOINTS names, as parameters of a test."""

import os
from pathlib import Path

import pytest


def supplied_checkpoints():
    name = os.environ.get("MOE_QUANT_TEST_CHECKPOINTS")
    if not name:
        return [pytest.param(None, marks=pytest.mark.skip(reason="MOE_QUANT_TEST_CHECKPOINTS is not set"))]
    folders = sorted(path.parent for path in Path(name).resolve().glob("*/expected.tensors"))
    if not folders:
        raise ValueError(f"MOE_QUANT_TEST_CHECKPOINTS={name} holds no folder with an expected.tensors")
    return [pytest.param(folder, id=folder.name) for folder in folders]
