import pytest

from tests.cluster.router.live import LiveEngine


@pytest.fixture
def start_engine():
    engines = []

    def start(**options):
        engines.append(LiveEngine(**options))
        return engines[-1]

    yield start
    for engine in engines:
        engine.stop()
