"""The request vocabulary as protobuf messages, for both ends of a router's stream to a replica."""

from array import array
from dataclasses import fields
from functools import partial
from operator import attrgetter

from crossfeed.core.errors import ErrorCode
from crossfeed.core.protocol.request import (
    Admitted,
    Cancel,
    Command,
    DisaggMode,
    EngineRequest,
    Event,
    Failed,
    Finished,
    FinishReason,
    KVEvents,
    KVTransferMessage,
    Loan,
    Logprobs,
    NonFiniteLogits,
    Notice,
    PromptLogprobs,
    ReplicaLoad,
    ReplicaUpdate,
    ResendCache,
    RouterLoad,
    TokenOutput,
    Transferred,
)
from crossfeed.core.protocol.sampling import SamplingParams
from crossfeed.proto import replica_pb2 as pb

_SAMPLING_FIELDS = [field.name for field in fields(SamplingParams)]
_BEFORE_TOKENS = (Admitted, PromptLogprobs, Transferred)
_load_fields = attrgetter(*ReplicaLoad._fields)
_new_token = partial(tuple.__new__, TokenOutput)  # unlike `TokenOutput._make`, it runs no Python


def encode_command(command: Command) -> pb.Command:
    match command:
        case EngineRequest():
            return _encode_submit(command)
        case KVTransferMessage(request_id, message):
            return pb.Command(request_id=request_id, handoff=message)
        case Loan(request_id, message):
            return pb.Command(request_id=request_id, loan=message)
        case Cancel(request_id):
            return pb.Command(request_id=request_id, cancel=True)
        case ResendCache():
            return pb.Command(resend_cache=True)


def decode_command(command: pb.Command) -> Command:
    match command.WhichOneof("kind"):
        case "submit":
            return _decode_submit(command)
        case "handoff":
            return KVTransferMessage(command.request_id, command.handoff)
        case "loan":
            return Loan(command.request_id, command.loan)
        case "cancel":
            return Cancel(command.request_id)
        case _:
            return ResendCache()


def encode_share(share: RouterLoad) -> pb.Share:
    return pb.Share(**share._asdict())


def decode_share(share: pb.Share) -> RouterLoad:
    return RouterLoad(share.requests, share.prompt_tokens, share.suspects)


def encode_bulletin(bulletin: ReplicaUpdate) -> pb.Update:
    update = pb.Update(
        load=pb.Load(**bulletin.load._asdict()),
        others=encode_share(bulletin.others),
        cache=pb.CacheNews(**bulletin.cache._asdict()) if bulletin.cache else None,
    )
    request_ids: list[int] = []
    token_ids: list[int] = []
    for event in bulletin.events:
        if not isinstance(event, TokenOutput):
            update.notices.append(_encode_notice(event))
            continue
        if event.logprobs is not None:
            update.logprobs[len(token_ids)].CopyFrom(_encode_logprobs(event.logprobs))
        request_ids.append(event.request_id)
        token_ids.append(event.token_id)
    update.request_ids.extend(request_ids)
    update.token_ids.extend(token_ids)
    return update


def decode_bulletin(update: pb.Update) -> ReplicaUpdate:
    notices = [_decode_notice(notice) for notice in update.notices]
    logprobs: list[Logprobs | None] = [None] * len(update.token_ids)
    for index, entry in update.logprobs.items():
        logprobs[index] = _decode_logprobs(entry)
    events: list[Event] = [notice for notice in notices if isinstance(notice, _BEFORE_TOKENS)]
    events += map(_new_token, zip(update.request_ids[:], update.token_ids[:], logprobs, strict=True))
    events += [notice for notice in notices if not isinstance(notice, _BEFORE_TOKENS)]
    cache = update.cache
    return ReplicaUpdate(
        events,
        ReplicaLoad._make(_load_fields(update.load)),
        decode_share(update.others),
        KVEvents(cache.number, cache.stored, cache.dropped, cache.snapshot, cache.in_host),
    )


def _encode_submit(request: EngineRequest) -> pb.Command:
    submit = pb.Submit(
        tokens=array("i", request.tokens).tobytes(),
        prompt_length=request.prompt_length,
        part=request.disagg_mode,
        priority=request.priority,
        cache_salt=request.cache_salt,
        borrow_below=request.borrow_below,
        sampling=pb.Sampling(**{name: getattr(request.sampling, name) for name in _SAMPLING_FIELDS}),
    )
    return pb.Command(request_id=request.id, submit=submit)


def _decode_submit(command: pb.Command) -> EngineRequest:
    submit, sampling = command.submit, command.submit.sampling
    values = {name: getattr(sampling, name) for name in _SAMPLING_FIELDS}
    values["logit_bias"] = dict(sampling.logit_bias)
    values["stop_token_ids"] = frozenset(sampling.stop_token_ids)
    for name in ("logprobs", "prompt_logprobs"):
        values[name] = getattr(sampling, name) if sampling.HasField(name) else None
    return EngineRequest(
        command.request_id,
        array("i", submit.tokens),
        submit.prompt_length,
        SamplingParams(**values),
        DisaggMode(submit.part),
        submit.priority,
        submit.cache_salt,
        submit.borrow_below,
    )


def _encode_logprobs(logprobs: Logprobs) -> pb.Logprobs:
    ids, values = [token for token, _ in logprobs.top], [logprob for _, logprob in logprobs.top]
    return pb.Logprobs(chosen=logprobs.chosen, top_ids=ids, top_logprobs=values)


def _decode_logprobs(entry: pb.Logprobs) -> Logprobs:
    return Logprobs(entry.chosen, list(zip(entry.top_ids, entry.top_logprobs, strict=True)))


def _encode_notice(notice: Notice) -> pb.Notice:
    match notice:
        case PromptLogprobs(request_id, logprobs):
            entries = pb.PromptLogprobs(logprobs=map(_encode_logprobs, logprobs))
            return pb.Notice(request_id=request_id, prompt_logprobs=entries)
        case Admitted(request_id, cached_tokens):
            return pb.Notice(request_id=request_id, admitted_with_cached_tokens=cached_tokens)
        case KVTransferMessage(request_id, message):
            return pb.Notice(request_id=request_id, handoff=message)
        case Loan(request_id, message):
            return pb.Notice(request_id=request_id, loan=message)
        case Transferred(request_id, byte_count, seconds):
            return pb.Notice(
                request_id=request_id, transferred=pb.Transferred(byte_count=byte_count, seconds=seconds)
            )
        case Finished(request_id, reason):
            return pb.Notice(request_id=request_id, finished=reason)
        case Failed(request_id, code, text):
            return pb.Notice(request_id=request_id, failed=pb.Failure(code=code, message=text))
        case NonFiniteLogits(request_id):
            return pb.Notice(request_id=request_id, accused=True)


def _decode_notice(notice: pb.Notice) -> Notice:
    match notice.WhichOneof("kind"):
        case "admitted_with_cached_tokens":
            return Admitted(notice.request_id, notice.admitted_with_cached_tokens)
        case "prompt_logprobs":
            return PromptLogprobs(
                notice.request_id, list(map(_decode_logprobs, notice.prompt_logprobs.logprobs))
            )
        case "handoff":
            return KVTransferMessage(notice.request_id, notice.handoff)
        case "loan":
            return Loan(notice.request_id, notice.loan)
        case "transferred":
            return Transferred(notice.request_id, notice.transferred.byte_count, notice.transferred.seconds)
        case "finished":
            return Finished(notice.request_id, FinishReason(notice.finished))
        case "accused":
            return NonFiniteLogits(notice.request_id)
        case _:
            return Failed(notice.request_id, ErrorCode(notice.failed.code), notice.failed.message)
