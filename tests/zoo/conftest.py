import pytest

from zoo.worker import Worker


@pytest.fixture(scope="session")
def worker(tmp_path_factory):
    started = Worker(tmp_path_factory.mktemp("zoo"))
    yield started
    started.close()
