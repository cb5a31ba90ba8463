import shutil
import tarfile

import pytest

from tests.released.comparison import FIXTURE_ARCHIVE


@pytest.fixture(scope="session")
def released_directory(tmp_path_factory):
    """The extracted `fixtures.tar.xz`. Tests must not modify it."""
    directory = tmp_path_factory.mktemp("released")
    with tarfile.open(FIXTURE_ARCHIVE) as archive:
        archive.extractall(directory, filter="data")
    return directory


@pytest.fixture
def working_directory(released_directory, tmp_path, monkeypatch):
    """A writable copy of the fixtures, as the current directory: stored paths are relative."""
    directory = shutil.copytree(released_directory, tmp_path / "fixtures")
    monkeypatch.chdir(directory)
    monkeypatch.setenv("ASKWHY_DEVICE", "cpu")
    monkeypatch.setenv("ASKWHY_CACHE", str(tmp_path / "cache"))
    return directory
