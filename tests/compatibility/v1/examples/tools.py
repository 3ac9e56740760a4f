"""Has the model call a function, and gives it the result. The model must know tools, as Granite does."""

import json

import crossfeed

DEGREES = {"Oslo": 4, "Lisbon": 19}
THERMOMETER: crossfeed.Tool = {
    "name": "get_temperature",
    "description": "The temperature in a city now, in degrees Celsius.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"enum": list(DEGREES)}},
        "required": ["city"],
        "additionalProperties": False,
    },
}

messages: list[crossfeed.Message] = [{"role": "user", "content": "How warm is it in Lisbon?"}]
with crossfeed.Client() as client:
    answer = client.chat(messages, tools=[THERMOMETER], tool_choice=THERMOMETER, temperature=0, max_tokens=60)
    messages.append(answer.message)
    for call in answer.tool_calls:
        print(f"{call.name}({call.arguments})")
        result = {"celsius": DEGREES[json.loads(call.arguments)["city"]]}
        messages.append({"role": "tool", "tool_call_id": call.id, "content": json.dumps(result)})
    print(client.chat(messages, temperature=0, max_tokens=24).text)
