import shutil

import pytest


@pytest.fixture(scope="session")
def originals(tmp_path_factory):
    return tmp_path_factory.mktemp("folders")


@pytest.fixture
def make(originals, tmp_path, monkeypatch):
    """A copy, in the working folder, of what a function of support.model_folders saves."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("USE_HUB_KERNELS", "NO")

    def copy(save, name="model"):
        if not (original := originals / save.__name__).exists():
            save(original)
        return shutil.copytree(original, tmp_path / name)

    return copy
