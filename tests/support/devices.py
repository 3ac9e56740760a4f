"""The devices of a cluster test that runs on the CPU and on one GPU."""

from tests.support.marks import exhaustive, gpu

DEVICES = [exhaustive("cpu"), gpu("cuda")]


def deployment_on(device):
    """On a GPU, up to five ranks share the card, with few shapes to compile and capture."""
    deployment = {"device": device, "cache": {"page_size": 8, "max_tokens": 2048}, "prefill": {"groups": 0}}
    if device == "cuda":
        deployment["cache"]["page_size"] = 16
        deployment["placement"] = {"devices_per_rank": 0.2}
        deployment["limits"] = {"max_context": 128, "max_running": 4, "max_step_tokens": 64}
    return deployment
