import sys
from unittest.mock import Mock

from crossfeed.cluster.deployment import Deployment
from crossfeed.cluster.planning.engines import resolve_spec
from crossfeed.core.errors import ErrorCode
from crossfeed.core.protocol.events import KVTransferMessage
from crossfeed.core.protocol.request import DisaggMode, EngineRequest
from crossfeed.core.protocol.roles import Role
from crossfeed.core.protocol.sampling import SamplingParams
from tests.contract.pair import of_type, token_ids
from tests.contract.replica import Replica
from tests.contract.suite import EngineContract
from tests.support.serving import wait_for
from tests.support.tiny import random_prompt
from tests.support.workload import POISON, write_poisoned_checkpoint


class TestVllm(EngineContract):
    engine = "vllm"

    def test_another_requests_pages_are_refused(self, pair):
        """Given their transfer parameters, vLLM itself would generate from them."""
        pair.relay(to_decode=False)
        own, other = (
            pair.submit(pair.request(random_prompt(43, seed), mode=DisaggMode.PREFILL)) for seed in (1, 2)
        )
        (offer,) = pair.wait(lambda: of_type(KVTransferMessage, pair.prefill.events[other.id]), "an offer")
        pair.decode.tell("deliver", offer._replace(request_id=own.id))

        assert pair.finish(own)[-1][1:] == (
            ErrorCode.UNAVAILABLE,
            "prefill offered the pages of another request",
        )
        pair.cancel(other)

    def test_what_vllm_refuses_fails_alone(self, pair):
        failure = pair.serve(random_prompt(4), temperature=3)[-1]
        assert failure.code is ErrorCode.INVALID_ARGUMENT
        assert "temperature must be in [0, 2]" in failure.message


def test_logits_that_are_not_finite_end_the_rank_and_give_no_token(tmp_path, capfd):
    model, small = str(write_poisoned_checkpoint(tmp_path)), {"page_size": 32, "max_tokens": 512}
    deployment = Deployment(model=model, engine="vllm", cache=small, router={"remote_prefill": "never"})
    replica = Replica(resolve_spec(deployment), Role.DECODE)
    try:
        replica.wait_until_started()
        replica.tell("submit", EngineRequest(1, [5, POISON], 2, SamplingParams(2, temperature=0)))
        wait_for(lambda: replica.process.poll() or token_ids(replica.events[1]), what="the step")
        assert not token_ids(replica.events[1])
        assert "NaN" in capfd.readouterr().err
    finally:
        replica.stop()


def test_on_an_amd_gpu_the_connector_gets_nixls_rocm_build_with_locking(monkeypatch):
    from crossfeed.workers.vllm import worker

    rocm = Mock()
    monkeypatch.setitem(sys.modules, "nixl_rocm", rocm)
    monkeypatch.setattr("torch.version.hip", "7.0")
    monkeypatch.setattr(worker, "select_interface", Mock())
    monkeypatch.setattr(worker.base_worker, "NixlWrapper", None)
    worker.VllmWorker(Mock(platform="cuda"), "127.0.0.1")
    assert worker.base_worker.NixlWrapper("name", None).nixl is rocm.nixl_agent.return_value
    assert rocm._bindings.nixlAgentConfig().syncMode is rocm._bindings.NIXL_THREAD_SYNC_RW
