import pytest

from tests.packaging.released import release


@pytest.fixture(scope="session")
def release_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    release.unpack(folder)
    return folder


@pytest.fixture
def old(release_folder):
    """The variables under which a process imports the release instead of this code."""
    return {"PYTHONPATH": f"{release_folder}/worker_sdk:{release_folder}/server"}
