import pytest
from huggingface_hub import constants

from models.mock_hub import MockHub


@pytest.fixture(autouse=True)
def import_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KILLCORD_CACHE", str(tmp_path / "import-cache"))
    return tmp_path / "import-cache"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "tiny").mkdir()
    return tmp_path / "tiny"


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """In every test, so that a name mistaken for a repo never leaves the machine."""
    with MockHub(tmp_path / "hub-cache") as hub:
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(hub.cache))
        monkeypatch.setenv("HF_HUB_CACHE", str(hub.cache))
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hub-home"))
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        for name in ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_XET", "HF_TOKEN"):
            monkeypatch.delenv(name, raising=False)
        yield hub
