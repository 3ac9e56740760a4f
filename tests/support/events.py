"""Reads Responses and Messages streams, and validates each event against the vendor's own types."""

import json

from anthropic.types import ErrorResponse, RawMessageStreamEvent
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

RESPONSES_EVENT = TypeAdapter(ResponseStreamEvent)
MESSAGES_EVENT = TypeAdapter(RawMessageStreamEvent | ErrorResponse)


def valid_events(stream, event_type):
    """The packages' clients build events without validating them, so this reads the stream's text."""
    events = []
    for frame in stream.removesuffix("\n\n").split("\n\n"):
        if not frame.startswith(":"):
            name, data = frame.split("\n")
            events.append(json.loads(data.removeprefix("data: ")))
            assert name == f"event: {event_type.validate_python(events[-1]).type}"
    return events
