import os

import pytest
from clusters import Personal, Shared


@pytest.fixture(scope="session", autouse=True)
def without_the_users_own_cluster(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("NEAP_")]:
            patch.delenv(name)
        for name in ["XDG_CONFIG_HOME", "XDG_STATE_HOME", "XDG_CACHE_HOME"]:
            patch.setenv(name, str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(scope="session")
def personal():
    with Personal() as cluster:
        yield cluster


@pytest.fixture(scope="session")
def shared():
    with Shared() as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def cluster(personal, monkeypatch, tmp_path):
    """Each test starts in an empty folder, with NEAP_URL naming the personal cluster."""
    monkeypatch.setenv("NEAP_URL", personal.url)
    monkeypatch.chdir(tmp_path)
    return personal
