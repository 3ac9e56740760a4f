from array import array
from typing import get_args

from crossfeed.core.errors import ErrorCode
from crossfeed.core.protocol import events, wire
from crossfeed.core.protocol.request import Cancel, Command, DisaggMode, EngineRequest, ResendCache
from crossfeed.core.protocol.sampling import SamplingParams

ID = 2**63 + 1
LOGPROBS = events.Logprobs(-0.5, [(3, -0.25)])


def over_the_wire(message):
    return type(message).FromString(message.SerializeToString())


def test_every_command_survives():
    sampling = SamplingParams(5, logit_bias={1: 2}, logprobs=0, stop_token_ids=frozenset([4]))
    commands = [
        EngineRequest(ID, array("i", [1, 2, 3]), 2, sampling, DisaggMode.PREFILL, -1, b"salt", 64),
        events.KVTransferMessage(ID, b"fetch", opens=True),
        Cancel(0),
        ResendCache(),
    ]
    decoded = [wire.decode_command(over_the_wire(wire.encode_command(command))) for command in commands]
    assert decoded == commands
    assert tuple(map(type, decoded)) == get_args(Command)


def test_every_event_survives_and_notices_keep_their_order():
    sent = [
        events.KVTransferMessage(ID, b"to the prefix peer"),
        events.Admitted(ID, 0),
        events.KVTransferMessage(ID, b"to decode"),
        events.PromptLogprobs(ID, events.PackedLogprobs([LOGPROBS.pack()])),
        events.Transferred(2, 4096, 0.5),
        events.NonFiniteLogits(3),
        events.TokenOutput(2, 7),
        events.TokenOutput(ID, 8, LOGPROBS),
        events.Finished(2, events.FinishReason.LENGTH),
        events.Failed(4, ErrorCode.UNAVAILABLE, "why"),
    ]
    load = events.ReplicaLoad(*range(len(events.ReplicaLoad._fields)))
    update = events.ReplicaUpdate(
        sent, load, events.RouterLoad(1, 2, 3), events.KVEvents(9, [ID], [5], True, [6])
    )
    decoded = wire.decode_update(over_the_wire(wire.encode_update(update)))
    assert decoded == update
    assert list(map(type, decoded.events)) == list(map(type, sent))
    assert set(map(type, sent)) == set(get_args(events.Event))
    assert decoded.events[-1].code is ErrorCode.UNAVAILABLE


def test_packed_logprobs_read_as_they_were():
    entries = [LOGPROBS, events.Logprobs(-2.0, []), events.Logprobs(-1.0, [(2**24 - 1, -1.0), (0, -8.5)])]
    packed = events.PackedLogprobs([entry.pack() for entry in entries])
    assert (list(packed), list(packed[1:])) == (entries, entries[1:])
