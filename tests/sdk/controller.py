"""The admin service alone, with a controller that follows a script."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from crossfeed.proto import admin_pb2 as pb
from crossfeed.proto import admin_pb2_grpc as rpc

PLAN = pb.Plan(steps=["start decode-1", "stop decode-0"], change=3)


def status(*, starting=False, **controller):
    group = {"name": "decode-1", "state": "starting", "detail": "loading"} if starting else {"state": "ready"}
    settings = {"connected": True, "change": 3, "settled": not starting, "decode_groups": 2} | controller
    return pb.GetStatusResponse(ready=True, groups=[group], controller=settings)


def busy_status():
    """Has something in every part."""
    rank = {"pid": 41, "host": "node-a", "device": "cuda:0", "role": "decode", "running": 3, "pages_free": 7}
    rank |= {"step_seconds": 0.25, "peer_wait_seconds": 0.002, "slowdown": 8.5}
    decode = {"name": "decode-0", "role": "decode", "state": "ready", "ranks": [rank], "engine": "native"}
    decode |= {"revision": "0123456789abcdef", "slowdown": 8.5}
    experts = {"expert_load": [{"tokens": [1, 9]}, {"tokens": [5, 5]}], "expert_imbalance": 1.4}
    return pb.GetStatusResponse(
        ready=True,
        served_names=["smol"],
        max_context=256,
        groups=[
            decode
            | experts
            | {
                "tensor_parallel": 2,
                "all_to_all": "torch",
                "max_graph_tokens": 144,
                "only_prompts_in_graphs": True,
            },
            {"name": "prefill-1", "role": "prefill", "state": "starting", "detail": "[loading]"},
        ],
        links=[{"source": "prefill-0", "destination": "decode-0", "bytes_per_second": 2.5e8, "slow": True}],
        warnings=["a link is slow"],
        controller={
            "connected": True,
            "change": 2,
            "prefill_groups": 1,
            "decode_groups": 3,
            "failures": ["prefill-0: rank 1 died"],
            "failed_groups": 4,
        },
        autoscaling={
            "policy": "slo",
            "prefill_groups": 2,
            "decode_groups": 3,
            "reason": "the queue grows",
            "decisions": [
                {"time": 1e9, "action": "grow", "role": "decode", "groups": 3, "reason": "pages ran out"}
            ],
            "decision_counts": {"grow": 5},
            "warnings": ["the target cannot be met"],
        },
    )


class ScriptedController(rpc.AdminServiceServicer):
    def __init__(self):
        self.statuses = [status()]  # the last one stays
        self.plan = PLAN
        self.changes = []

    def GetStatus(self, request, context):
        return self.statuses.pop(0) if len(self.statuses) > 1 else self.statuses[0]

    def GetProfile(self, request, context):
        return pb.GetProfileResponse(profile="{}")

    def _change(self, request, context):
        self.changes.append(request)
        plan = pb.Plan(steps=self.plan.steps) if request.dry_run else self.plan
        return pb.ScaleResponse(plan=plan)  # the four responses are alike on the wire

    Scale = Drain = Switch = Apply = _change


@pytest.fixture
def admin():
    controller, server = ScriptedController(), grpc.server(ThreadPoolExecutor(2))
    rpc.add_AdminServiceServicer_to_server(controller, server)
    controller.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    yield controller
    server.stop(None)
