import pytest

from tests.serve.process import serving

KEY = "sk-test"


@pytest.fixture(scope="session")
def server(trained):
    """The tiny random target with its draft, behind a key."""
    flags = "--draft", trained / "draft", "--max-body-mb", 0.1, "--max-queue", 8
    flags += "--tree-nodes", 8  # so that what is accepted does not depend on the clock
    flags += "--allow-host", "proxy.test", "--allow-origin", "http://page.test"
    with serving(*flags, key=KEY) as served:
        yield served
