from tests.contract.suite import EngineContract


class TestNative(EngineContract):
    engine = "native"
