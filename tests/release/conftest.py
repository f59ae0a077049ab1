import pytest

from tests.release import stored


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """The files that the release wrote. Only read them."""
    return stored.unpack(tmp_path_factory.mktemp("released"))


@pytest.fixture
def root(tmp_path):
    """The same files, for one test to change."""
    return stored.unpack(tmp_path)
