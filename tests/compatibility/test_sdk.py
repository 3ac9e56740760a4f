"""Programs written against version 1 of the SDK."""

import dataclasses
import inspect
import re
import runpy
import typing

import pytest
import tokenizers

import crossfeed
from crossfeed.cluster.router.policy.replica_registry import ServedModel
from tests.compatibility.frozen import V1, read_json
from tests.support.scripted import EOS, GRANITE, ids, reference_tokenizer, tokenizer_folder

_PROTOCOLS = {"__init__", "__iter__", "__next__", "__enter__", "__exit__"}
_PROTOCOLS |= {"__aiter__", "__anext__", "__aenter__", "__aexit__"}


@pytest.fixture
def run(front, backend, monkeypatch, capsys):
    monkeypatch.setenv("CROSSFEED_ADDRESS", front.address)

    def run(example):
        runpy.run_path(str(V1 / f"examples/{example}.py"))
        return capsys.readouterr().out

    return run


def test_the_stream_example(run, backend):
    backend.say("It is Paris.")
    assert re.fullmatch(r"It is Paris\.\n5 tokens, the first after \d+\.\d\d s\n", run("stream"))
    (child,) = backend.opened
    assert "capital of France" in reference_tokenizer().decode(child.prompt)
    assert (child.sampling.temperature, child.sampling.max_tokens) == (0, 32)


def test_the_batch_example(run, backend):
    def label(child):
        broken = "broken" in reference_tokenizer().decode(list(child.prompt))
        return [ids(" negative" if broken else " positive"), [EOS]]

    backend.script = label
    assert run("batch").splitlines() == [
        "negative: Arrived broken, and nobody answers.",
        "positive: Best kettle I have owned.",
        "positive: Wonderful, thank you!",
    ]
    assert all(child.sampling.grammar for child in backend.opened)


def test_the_structured_output_example(run, backend):
    backend.say('{"city": "Paris", "is_capital": true}')
    assert run("structured_output") == "{'city': 'Paris', 'is_capital': True}\n"
    assert backend.opened[0].sampling.grammar


def test_the_tools_example(run, backend):
    folder, end = tokenizer_folder(GRANITE), 0
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    call = '<|tool_call|>[{"name": "get_temperature", "arguments": {"city": "Lisbon"}}]'
    replies = iter([call, "It is mild."])
    backend.model = ServedModel(("granite",), folder, 49155, frozenset({end}), 4096, id="granite")
    backend.script = lambda child: [[token] for token in [*tokenizer.encode(next(replies)).ids, end]]
    assert run("tools") == 'get_temperature({"city": "Lisbon"})\nIt is mild.\n'
    assert '{"celsius": 19}' in tokenizer.decode(list(backend.opened[1].prompt))


def _parameters(path, function):
    for position, each in enumerate(inspect.signature(function).parameters.values()):
        if each.kind is each.VAR_KEYWORD:
            for options in typing.get_args(each.annotation):
                yield from (f"{path}({key}) by keyword" for key in options.__annotations__)
        elif position and each.kind is not each.VAR_POSITIONAL:
            if each.kind is not each.POSITIONAL_ONLY:
                yield f"{path}({each.name}) by keyword"
            if each.kind is not each.KEYWORD_ONLY:
                yield f"{path}({each.name}) at position {position}"
            if each.default is each.empty:
                yield f"{path}({each.name}) is required"


def public_api(name):
    """One line for each thing that a program can rely on."""
    owner = getattr(crossfeed, name)
    if typing.is_typeddict(owner):
        return [f"{name}[{key}]" for key in owner.__annotations__]
    lines = [f"{name} extends {base.__name__}" for base in owner.__mro__[1:-1] if base.__name__[0] != "_"]
    fields = [field.name for field in dataclasses.fields(owner)] if dataclasses.is_dataclass(owner) else []
    inherited = set(dir(Exception if issubclass(owner, Exception) else object)) - _PROTOCOLS
    for key in sorted({*dir(owner), *fields} - inherited):
        if key.startswith("_") and key not in _PROTOCOLS:
            continue
        member, path = getattr(owner, key, None), f"{name}.{key}"
        if key == "__init__" and name not in ("Client", "AsyncClient", "Tls"):
            continue  # only the SDK constructs the others
        lines.append(path + " is async" * inspect.iscoroutinefunction(member))
        if inspect.isfunction(member):
            lines += _parameters(path, member)
    return lines


@pytest.mark.parametrize("name", read_json("sdk_api.json"))
def test_a_public_name_keeps_its_members_and_parameters(name):
    assert name in crossfeed.__all__
    frozen, current = set(read_json("sdk_api.json")[name]), set(public_api(name))
    required = {line for line in frozen | current if line.endswith(" is required")}
    assert frozen - required - current == set()
    methods = {line.removesuffix(" is async") for line in frozen}
    assert {line for line in required - frozen if line.partition("(")[0] in methods} == set()
