from tests.support.scripted import backend, front  # noqa: F401
