import os

import pytest

# Tests also load onnxruntime themselves, as a reference.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    """Keeps machine profiles and tuning results out of the developer's own cache."""
    os.environ["LAYERLAG_CACHE"] = str(tmp_path_factory.mktemp("cache"))
