"""The other examples run on a real model, in tests/system. The model there knows no tools."""

import runpy
from pathlib import Path

import tokenizers

from crossfeed.cluster.router.policy.replica_registry import ServedModel
from tests.support.scripted import GRANITE, tokenizer_folder


def test_the_tools_example_calls_its_function_and_returns_the_result(front, backend, monkeypatch, capsys):
    folder, end = tokenizer_folder(GRANITE), 0
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    replies = iter(
        ['<|tool_call|>[{"name": "get_temperature", "arguments": {"city": "Lisbon"}}]', "It is mild."]
    )
    backend.model = ServedModel(("granite",), folder, 49155, frozenset({end}), 4096, id="granite")
    backend.script = lambda order: [[token] for token in [*tokenizer.encode(next(replies)).ids, end]]
    monkeypatch.setenv("CROSSFEED_ADDRESS", front.address)

    runpy.run_path(str(Path(__file__).parents[2] / "examples/tools.py"))

    assert capsys.readouterr().out == 'get_temperature({"city": "Lisbon"})\nIt is mild.\n'
    assert backend.opened[0].sampling.grammar
    assert '{"celsius": 19}' in tokenizer.decode(list(backend.opened[1].prompt))
