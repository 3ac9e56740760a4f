from tests.cluster.conftest import cli  # noqa: F401
from tests.support.scripted import backend, front  # noqa: F401
