from crossfeed.core.errors import ErrorCode
from crossfeed.core.request import Handoff, Part
from tests.contract.pair import of_type
from tests.contract.suite import EngineContract
from tests.support.tiny import random_prompt


class TestVllm(EngineContract):
    engine = "vllm"

    def test_another_requests_pages_are_refused(self, pair):
        """Given their transfer parameters, vLLM itself would answer from them."""
        pair.relay(to_decode=False)
        own, other = (
            pair.submit(pair.request(random_prompt(43, seed), part=Part.PREFILL)) for seed in (1, 2)
        )
        (offer,) = pair.wait(lambda: of_type(Handoff, pair.prefill.events[other.id]), "an offer")
        pair.decode.tell("deliver", own.id, offer.message)

        assert pair.finish(own)[-1][1:] == (
            ErrorCode.UNAVAILABLE,
            "prefill offered the pages of another request",
        )
        pair.cancel(other)

    def test_what_vllm_refuses_fails_alone(self, pair):
        failure = pair.serve(random_prompt(4), temperature=3)[-1]
        assert failure.code is ErrorCode.INVALID_ARGUMENT
        assert "temperature must be in [0, 2]" in failure.message
