"""A prefill and a decode replica, with the test standing in for the router."""

import itertools
import shutil
from contextlib import contextmanager
from dataclasses import replace

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from crossfeed.cluster.deployment import Deployment
from crossfeed.cluster.planning.engines import resolve_spec
from crossfeed.core.protocol.events import Failed, Finished, KVTransferMessage, TokenOutput
from crossfeed.core.protocol.request import DisaggMode, EngineRequest
from crossfeed.core.protocol.roles import Role
from crossfeed.core.protocol.sampling import SamplingParams
from tests.contract.replica import Replica
from tests.support.serving import wait_for
from tests.support.tiny import SPECIAL_TOKENS, VOCAB_SIZE

PAGE_SIZE, PAGES, MAX_CONTEXT = 32, 24, 256
TRANSFER_TIMEOUT = 600


def of_type(kind, events):
    return [event for event in events if isinstance(event, kind)]


def token_ids(events):
    return [token.token_id for token in of_type(TokenOutput, events)]


class Pair:
    def __init__(self, spec, tokenizer):
        self.facts, self.tokenizer = spec.facts, tokenizer
        self.prefill, self.decode = Replica(spec, Role.PREFILL), Replica(spec, Role.DECODE)
        self._ids = itertools.count(2**63)

    def request(self, prompt, max_tokens=8, output=(), mode=DisaggMode.WHOLE, salt=b"", **sampling):
        sampling = SamplingParams(max_tokens, **{"temperature": 0} | sampling)
        return EngineRequest(
            next(self._ids), [*prompt, *output], len(prompt), sampling, mode, cache_salt=salt
        )

    def relay(self, copies=1, to_prefill=True, to_decode=True):
        def pass_on(receiver, count):
            return lambda message: [receiver.tell("deliver", message) for _ in range(count)]

        self.prefill.on_kv_message = pass_on(self.decode, copies * to_decode)
        self.decode.on_kv_message = pass_on(self.prefill, copies * to_prefill)

    def submit_unconfirmed(self, request):
        """Returns once decode has read the pages. It cannot learn whether prefill held them until `confirm`."""
        self.relay(to_prefill=False)
        self.decode.tell("hold_guard_reads", True)
        self.submit(request)
        self.wait(lambda: self._releases(request) or self.decode.ask("held_guard_reads"), "the read to end")
        return request

    def confirm(self, request):
        for release in self._releases(request):
            self.prefill.tell("deliver", release)
        self.decode.tell("hold_guard_reads", False)

    def _releases(self, request):
        return of_type(KVTransferMessage, self.decode.events[request.id])

    def submit(self, request):
        """Submits a request. A disaggregated request goes to both replicas."""
        if request.disagg_mode is DisaggMode.PREFILL:
            self.decode.tell("submit", replace(request, disagg_mode=DisaggMode.DECODE))
        (self.prefill if request.disagg_mode is DisaggMode.PREFILL else self.decode).tell("submit", request)
        return request

    def events(self, request):
        return self.prefill.events[request.id] + self.decode.events[request.id]

    def finish(self, request):
        self.wait(lambda: of_type((Finished, Failed), self.events(request)), "the request to end")
        self.cancel(request)
        return self.events(request)

    def serve(self, *arguments, **options):
        return self.finish(self.submit(self.request(*arguments, **options)))

    def cancel(self, request):
        for replica in (self.prefill, self.decode):
            replica.tell("cancel", request.id)

    def wait(self, condition, what):
        def holds():
            assert self.prefill.process.poll() is self.decode.process.poll() is None, "a replica has died"
            return condition()

        return wait_for(holds, what=what)

    def wait_until_idle(self):
        def idle(replica):
            load = replica.ask("heartbeat").load
            unheld = load.pages_cached + load.pages_free
            return (load.running, load.waiting, load.pages_held, unheld) == (0, 0, 0, PAGES)

        self.wait(lambda: idle(self.prefill) and idle(self.decode), "every page to be given back")


@contextmanager
def running_pair(engine, checkpoint, folder):
    """The copy in `folder` gets a tokenizer of bytes, which grammars need."""
    shutil.copytree(checkpoint, folder, dirs_exist_ok=True)
    words = SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    words += [f"t{token}" for token in range(len(words), VOCAB_SIZE)]
    tokenizer = Tokenizer(models.BPE({word: token for token, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))

    deployment = Deployment(
        model=str(folder),
        engine=engine,
        limits={"max_context": MAX_CONTEXT, "max_running": 4, "max_step_tokens": 48},
        failures={"transfer_timeout": f"{TRANSFER_TIMEOUT}s"},
        cache={"page_size": PAGE_SIZE, "max_tokens": PAGE_SIZE * PAGES},
    )
    pair = Pair(resolve_spec(deployment), tokenizer)
    try:
        pair.prefill.wait_until_started()
        pair.decode.wait_until_started()
        yield pair
    finally:
        pair.prefill.stop()
        pair.decode.stop()
