"""Converts commands and events to protobuf and back, for both ends of a router's stream to a replica.

Tokens, which are most of the traffic, travel in packed arrays. Any other NamedTuple of scalars is converted by its
field names, so a new notice or command needs only its class and a message of the same name in replica.proto.
"""

from array import array
from dataclasses import fields
from functools import partial
from operator import attrgetter
from typing import Any, get_args

from crossfeed.core.protocol.events import (
    Event,
    Failed,
    Finished,
    KVEvents,
    Logprobs,
    Notice,
    PackedLogprobs,
    PromptLogprobs,
    ReplicaLoad,
    ReplicaUpdate,
    RouterLoad,
    TokenOutput,
)
from crossfeed.core.protocol.request import Command, DisaggMode, EngineRequest
from crossfeed.core.protocol.sampling import SamplingParams
from crossfeed.core.protocol.tenant import Tenant
from crossfeed.proto import replica_pb2 as pb

_CLASS_BY_NAME = {cls.__name__: cls for cls in get_args(Command | Notice)}
# The class in each `oneof` field of a Command or a Notice, and the reverse.
_CLASS_OF = {
    field.name: _CLASS_BY_NAME[field.message_type.name]
    for field in (*pb.Command.DESCRIPTOR.fields, *pb.Notice.DESCRIPTOR.fields)
    if field.message_type
}
_FIELD_OF = {cls: name for name, cls in _CLASS_OF.items()}
_SAMPLING_FIELDS = [field.name for field in fields(SamplingParams)]
_AFTER_TOKENS = (Finished, Failed)
_replica_load_fields = attrgetter(*ReplicaLoad._fields)
_router_load_fields = attrgetter(*RouterLoad._fields)
_kv_events_fields = attrgetter(*KVEvents._fields)
_new_token = partial(tuple.__new__, TokenOutput)  # unlike `TokenOutput._make`, it runs no Python


def encode_command(command: Command) -> pb.Command:
    if isinstance(command, EngineRequest):
        return pb.Command(submit=_encode_request(command))
    return pb.Command(**_encode_oneof(command))


def decode_command(message: pb.Command) -> Command:
    command: Command = (
        _decode_request(message.submit) if message.HasField("submit") else _decode_oneof(message)
    )
    return command


def encode_router_load(load: RouterLoad) -> pb.RouterLoad:
    return pb.RouterLoad(**load._asdict())


def decode_router_load(load: pb.RouterLoad) -> RouterLoad:
    return RouterLoad._make(_router_load_fields(load))


def encode_update(update: ReplicaUpdate) -> pb.ReplicaUpdate:
    message = pb.ReplicaUpdate(
        load=pb.ReplicaLoad(**update.load._asdict()),
        other_routers=encode_router_load(update.other_routers),
        kv_events=pb.KVEvents(**update.kv_events._asdict()) if update.kv_events else None,
    )
    request_ids: list[int] = []
    token_ids: list[int] = []
    for event in update.events:
        if not isinstance(event, TokenOutput):
            message.notices.append(_encode_notice(event))
            continue
        if event.logprobs is not None:
            message.logprobs[len(token_ids)].CopyFrom(_encode_logprobs(event.logprobs))
        request_ids.append(event.request_id)
        token_ids.append(event.token_id)
    message.request_ids.extend(request_ids)
    message.token_ids.extend(token_ids)
    return message


def decode_update(message: pb.ReplicaUpdate) -> ReplicaUpdate:
    """Notices keep their order: a router tells a prefix fetch from a handoff by the Admitted between them."""
    notices = [_decode_notice(notice) for notice in message.notices]
    logprobs: list[Logprobs | None] = [None] * len(message.token_ids)
    for index, entry in message.logprobs.items():
        logprobs[index] = _decode_logprobs(entry)
    events: list[Event] = [notice for notice in notices if not isinstance(notice, _AFTER_TOKENS)]
    events += map(_new_token, zip(message.request_ids[:], message.token_ids[:], logprobs, strict=True))
    events += [notice for notice in notices if isinstance(notice, _AFTER_TOKENS)]
    return ReplicaUpdate(
        events,
        ReplicaLoad._make(_replica_load_fields(message.load)),
        decode_router_load(message.other_routers),
        KVEvents._make(_kv_events_fields(message.kv_events)),
    )


def _encode_request(request: EngineRequest) -> pb.EngineRequest:
    values = {name: getattr(request.sampling, name) for name in _SAMPLING_FIELDS}
    values["bad_words"] = [pb.BadWord(token_ids=word) for word in request.sampling.bad_words]
    return pb.EngineRequest(
        id=request.id,
        tokens=array("i", request.tokens).tobytes(),
        prompt_length=request.prompt_length,
        sampling=pb.SamplingParams(**values),
        disagg_mode=request.disagg_mode,
        priority=request.priority,
        cache_salt=request.cache_salt,
        peer_fetch_below=request.peer_fetch_below,
        tenant=pb.Tenant(**request.tenant._asdict()),
    )


def _decode_request(message: pb.EngineRequest) -> EngineRequest:
    sampling = message.sampling
    values = {name: getattr(sampling, name) for name in _SAMPLING_FIELDS}
    values["logit_bias"] = dict(sampling.logit_bias)
    values["stop_token_ids"] = frozenset(sampling.stop_token_ids)
    values["allowed_token_ids"] = frozenset(sampling.allowed_token_ids)
    values["bad_words"] = tuple(tuple(word.token_ids) for word in sampling.bad_words)
    for name in ("logprobs", "prompt_logprobs"):
        values[name] = getattr(sampling, name) if sampling.HasField(name) else None
    return EngineRequest(
        message.id,
        array("i", message.tokens),
        message.prompt_length,
        SamplingParams(**values),
        DisaggMode(message.disagg_mode),
        message.priority,
        message.cache_salt,
        message.peer_fetch_below,
        Tenant(message.tenant.name, message.tenant.weight, message.tenant.max_priority),
    )


def _encode_logprobs(logprobs: Logprobs) -> pb.Logprobs:
    ids, values = [token for token, _ in logprobs.top], [logprob for _, logprob in logprobs.top]
    return pb.Logprobs(chosen=logprobs.chosen, top_ids=ids, top_logprobs=values)


def _decode_logprobs(entry: pb.Logprobs) -> Logprobs:
    return Logprobs(entry.chosen, list(zip(entry.top_ids, entry.top_logprobs, strict=True)))


def _encode_notice(notice: Notice) -> pb.Notice:
    if isinstance(notice, PromptLogprobs):
        return pb.Notice(
            prompt_logprobs=pb.PromptLogprobs(request_id=notice.request_id, rows=notice.logprobs.rows)
        )
    return pb.Notice(**_encode_oneof(notice))


def _decode_notice(message: pb.Notice) -> Notice:
    if message.HasField("prompt_logprobs"):
        prompt = message.prompt_logprobs
        return PromptLogprobs(prompt.request_id, PackedLogprobs(prompt.rows))
    notice: Notice = _decode_oneof(message)
    return notice


def _encode_oneof(value: Any) -> dict[str, Any]:
    return {_FIELD_OF[type(value)]: value._asdict()}


def _decode_oneof(envelope: pb.Command | pb.Notice) -> Any:
    """Each field passes through its annotated type, which turns a string into its enum."""
    ((field, message),) = envelope.ListFields()
    cls = _CLASS_OF[field.name]
    return cls._make([convert(getattr(message, name)) for name, convert in cls.__annotations__.items()])
