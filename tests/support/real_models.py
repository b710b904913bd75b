"""The third-party models, which are not part of the repository."""

import os
from pathlib import Path

import pytest

MODELS = Path(os.environ.get("LAYERLAG_MODELS", Path(__file__).parents[3] / "shared" / "models"))


def real_model(name):
    """The folder of one real model. Skips the test where it is absent."""
    if not (MODELS / name).is_dir():
        pytest.skip(f"{name} is not in the folder that LAYERLAG_MODELS names")
    return MODELS / name
