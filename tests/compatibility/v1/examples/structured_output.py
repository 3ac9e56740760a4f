"""Gets an answer that is sure to match a JSON schema."""

import json

import crossfeed

SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 20}, "is_capital": {"type": "boolean"}},
    "required": ["city", "is_capital"],
    "additionalProperties": False,
}

with crossfeed.Client() as client:
    question: crossfeed.Message = {"role": "user", "content": "Describe Paris in JSON."}
    answer = client.chat([question], json_schema=SCHEMA, temperature=0, max_tokens=100)

assert answer.summary.finish_reason == "stop", "max_tokens cut the JSON off"
print(json.loads(answer.text))
