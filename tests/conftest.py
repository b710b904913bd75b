import os

import pytest


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    """Keeps machine profiles and tuning results out of the developer's own cache."""
    os.environ["LAYERLAG_CACHE"] = str(tmp_path_factory.mktemp("cache"))
