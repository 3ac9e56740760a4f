"""The router's decisions. Pure: no asyncio, gRPC or clock, so the simulator and the tests run this same code."""
