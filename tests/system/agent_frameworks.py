"""Runs a tool loop in each agent framework, with its defaults, and prints what happened as JSON.

It runs in the environment that scripts/setup-clients makes. The server's URL comes on stdin, after the slow imports.
"""

import asyncio
import json
import os
import sys

MODEL, QUESTION = sys.argv[1:]
cities, other_hosts = [], []


def stay_on_loopback(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] not in ("127.0.0.1", b"127.0.0.1"):
        other_hosts.append(str(arguments[0]))
        raise OSError("only loopback is allowed")


sys.addaudithook(stay_on_loopback)

import agents  # noqa: E402
import litellm  # noqa: E402
import pydantic_ai  # noqa: E402


def get_weather(city: str) -> str:
    """The weather in a city."""
    cities.append(city)
    return f"It is sunny in {city}."


async def agents_sdk():
    agent = agents.Agent(name="Forecaster", model=MODEL, tools=[agents.function_tool(get_weather)])
    return (await agents.Runner.run(agent, QUESTION)).final_output


async def agents_sdk_streamed():
    agent = agents.Agent(name="Forecaster", model=MODEL, tools=[agents.function_tool(get_weather)])
    run = agents.Runner.run_streamed(agent, QUESTION)
    async for _ in run.stream_events():
        pass
    return run.final_output


async def pydantic_ai_on(provider):
    return (await pydantic_ai.Agent(f"{provider}:{MODEL}", tools=[get_weather]).run(QUESTION)).output


async def litellm_on(provider):
    schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    function = {"name": "get_weather", "description": get_weather.__doc__, "parameters": schema}
    request = {"model": f"{provider}/{MODEL}", "tools": [{"type": "function", "function": function}]}
    messages = [{"role": "user", "content": QUESTION}]
    reply = (await litellm.acompletion(**request, messages=messages)).choices[0].message
    (call,) = reply.tool_calls
    result = get_weather(**json.loads(call.function.arguments))
    messages += [reply, {"role": "tool", "tool_call_id": call.id, "content": result}]
    stream = await litellm.acompletion(**request, messages=messages, stream=True)
    return "".join([chunk.choices[0].delta.content or "" async for chunk in stream])


async def litellm_overflow(provider):
    try:
        await litellm.acompletion(f"{provider}/{MODEL}", [{"role": "user", "content": "word " * 2000}])
    except litellm.BadRequestError as error:
        return type(error).__name__


async def main():
    runs = {"agents": agents_sdk(), "agents streamed": agents_sdk_streamed()}
    runs |= {f"pydantic-ai {name}": pydantic_ai_on(name) for name in ("openai", "anthropic")}
    runs |= {f"litellm {name}": litellm_on(name) for name in ("hosted_vllm", "openai/responses", "anthropic")}
    answers = await asyncio.gather(*runs.values())
    overflows = [await litellm_overflow(name) for name in ("hosted_vllm", "openai/responses", "anthropic")]
    result = {"answers": dict(zip(runs, answers, strict=True)), "overflows": overflows}
    print(json.dumps(result | {"cities": cities, "other_hosts": other_hosts}))


url = input()
os.environ |= dict.fromkeys(("OPENAI_BASE_URL", "HOSTED_VLLM_API_BASE"), f"{url}/v1") | {
    "ANTHROPIC_BASE_URL": url
}
asyncio.run(main())
