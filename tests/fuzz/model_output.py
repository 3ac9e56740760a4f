"""Fuzz targets for the tool parsers and the reasoning parser.

An input is three bytes (format, options, piece length), then text in which control characters stand for markup.
"""

import json
import re
from contextlib import suppress
from itertools import cycle

from crossfeed.cluster.tokenizer.chat.conversation import ToolDefinition
from crossfeed.cluster.tokenizer.chat.grammar import build_grammar
from crossfeed.cluster.tokenizer.chat.output_parser import OutputFormat, OutputParser, TextConstraint
from crossfeed.cluster.tokenizer.chat.reasoning_parser import ReasoningParser
from crossfeed.cluster.tokenizer.chat.special_tokens import NO_SPECIAL_TOKENS, SpecialTokens
from crossfeed.cluster.tokenizer.chat.tool_parsers import json_tool_parsers, xml_tool_parsers
from crossfeed.cluster.tokenizer.chat.tool_parsers.kimi_k2_tool_parser import KimiK2ToolParser
from crossfeed.cluster.tokenizer.chat.tool_parsers.llama_tool_parser import UNTAGGED_CALL, LlamaToolParser
from crossfeed.cluster.tokenizer.chat.tool_parsers.minimax_m3_tool_parser import MiniMaxM3ToolParser
from crossfeed.core.errors import RequestError
from crossfeed.proto import inference_pb2 as pb
from tests.support.families import CALLS, CITY, FAMILIES, FORECAST

JSON_PARSERS = {
    "granite": json_tool_parsers.GraniteToolParser(),
    "hermes": json_tool_parsers.HermesToolParser(),
    "deepseek_r1": json_tool_parsers.DEEPSEEK_V3,
    "deepseek_v31": json_tool_parsers.DEEPSEEK_V31,
    "kimi_k2": KimiK2ToolParser(),
    "llama": LlamaToolParser(),
}
PARSERS = JSON_PARSERS | {
    "deepseek_v32": xml_tool_parsers.DEEPSEEK_V32,
    "deepseek_v4": xml_tool_parsers.DEEPSEEK_V4,
    "sarvam": xml_tool_parsers.SARVAM,
    "glm_47": xml_tool_parsers.GLM_47,
    "qwen3_coder": xml_tool_parsers.QWEN3_CODER,
    "minimax_m2": xml_tool_parsers.MINIMAX_M2,
    "minimax_m3": MiniMaxM3ToolParser(),
}
CODES = [code for code in range(1, 32) if chr(code) not in "\t\n"]
THINK = [("<think>", "</think>"), ("<mm:think>", "</mm:think>")]


def special_tokens(tokens):
    return SpecialTokens(tokens, {text: n for n, text in enumerate(tokens)}, tokens.__getitem__)


def markup_of(name):
    found = re.findall(r'(?:\]<\]minimax\[>\[)?<[^<>\n]+>|"\w+": |```json', FAMILIES[name].calls)
    return dict(zip(CODES, dict.fromkeys([*found, *FAMILIES[name].tokens]), strict=False))


MARKUP = {name: markup_of(name) for name in PARSERS}
TOKENS = {name: special_tokens(FAMILIES[name].tokens) for name in PARSERS}
THINK_TOKENS = {tags: special_tokens(tags) for tags in THINK}


class CountingParser(OutputParser):
    ended_calls = 0

    def end_call(self):
        self.ended_calls += not self.complete
        super().end_call()


def parse(output_format, text, length=None):
    """Returns the reasoning, the text, each call's name and arguments, and how many calls were closed."""
    parser, text = CountingParser(output_format), output_format.special_tokens.spell(text)
    length = length or len(text) or 1
    shown = "".join(
        [*(parser.push(text[n : n + length]) for n in range(0, len(text), length)), parser.flush()]
    )
    calls = []
    for piece in parser.pieces:
        if piece.name is not None:
            calls.append([piece.name, ""])
        assert piece.number == len(calls) - 1
        calls[-1][1] += piece.arguments
    json.dumps([parser.reasoning, shown, calls], ensure_ascii=False).encode()  # no stand-in character is left
    return parser.reasoning, shown, calls, parser.ended_calls


def schema_from(data):
    """Any nesting of keywords, with references that repeat, dangle or form cycles, and values of wrong types."""
    numbers, budget = cycle(data), iter(range(40))
    leaves = [None, True, 7, {}, {"enum": ["1", None, 2.5]}, {"const": []}, {"type": ["string", "null"]}]
    leaves += [{"type": kind} for kind in ("string", "integer", "boolean", "null", "array", "object", {})]
    leaves += [
        {"$ref": "#" + to} for to in ("", "/$defs/a", "/$defs/b", "/$defs/a/anyOf/0", "/properties/days")
    ]
    keywords = ["allOf", "anyOf", "oneOf", "items", "properties", "additionalProperties", "required", "enum"]

    def node():
        number = next(numbers)
        if number < 64 or next(budget, None) is None:
            return leaves[number % len(leaves)]
        keyword, siblings = keywords[number % 8], node()
        children = [node() for _ in range(number // 8 % 4)]
        inner = (
            dict(zip(("at", "wet", "item"), children, strict=False)) if keyword == "properties" else children
        )
        return (siblings if isinstance(siblings, dict) else {}) | {
            keyword: node() if number % 8 in (3, 5) else inner
        }

    return {
        "properties": {key: node() for key in FORECAST["properties"]},
        "$defs": {"a": node(), "b": node()},
    }


def tool_calls(data):
    """What follows a NUL, if anything, chooses the tool's schema."""
    (family, options, length), (written, _, schema) = data[:3].ljust(3, b"\0"), data[3:].partition(b"\0")
    name = list(PARSERS)[family % len(PARSERS)]
    tool_parser, text = PARSERS[name], written.decode(errors="ignore").translate(MARKUP[name])
    tokens = TOKENS[name] if options & 1 else NO_SPECIAL_TOKENS
    tools = [ToolDefinition("forecast", "", schema_from(schema) if schema else FORECAST)]
    form = OutputFormat(tokens, None, tool_parser, tools, parallel_calls=not options & 2)

    _, shown, calls, ended = whole = parse(form, text)
    assert parse(form, text, 1 + length % 8) == whole, "streamed differs from whole"
    is_untagged_call = name == "llama" and UNTAGGED_CALL.match(text)
    if not is_untagged_call and not any(
        tag in text for tag in tool_parser.start_tags + tool_parser.recovery_tags
    ):
        assert (shown, calls) == (text, []), "text without a call was changed"
    if name not in JSON_PARSERS:  # which pass on the model's own JSON
        for _, arguments in calls[:ended]:
            assert isinstance(json.loads(arguments, parse_constant=int), dict)
    if schema:
        with suppress(RequestError):
            build_grammar(
                OutputFormat(tokens, None, tool_parser, tools, requires_call=True), pb.Constraint(), ()
            )
    else:
        check_string_argument(name, OutputFormat(tokens, None, tool_parser, tools), text)


def check_string_argument(name, output_format, text):
    """In a well-formed call, any string arrives as it was, unless it holds the tag that ends it."""
    if name in JSON_PARSERS:
        written = FAMILIES[name].calls.replace(*(json.dumps(s, ensure_ascii=False) for s in (CITY, text)))
    elif re.search(r"</.{0,6}parameter>|</arg_value>|\[>\[</", text):
        return
    else:
        written = FAMILIES[name].calls.replace(CITY, text)
    _, shown, calls, _ = parse(output_format, written)
    expected = [(CALLS[0][0], CALLS[0][1] | {"city": text}), CALLS[1]]
    assert (shown, [(tool, json.loads(arguments)) for tool, arguments in calls]) == ("", expected)


def tool_call_seeds():
    for family, name in enumerate(PARSERS):
        short = FAMILIES[name].calls
        for code, markup in MARKUP[name].items():
            short = short.replace(markup, chr(code))
        yield bytes([family, 1, 0]) + FAMILIES[name].calls.encode()
        yield bytes([family, 1, 1]) + FAMILIES[name].calls.removeprefix(PARSERS[name].start_tags[0]).encode()
        yield bytes([family, 0, 2]) + f"Text. {short} More.".encode()
        yield bytes([family, 3, 4]) + short.encode() + b"\0\x48\x03\x0f\x51\x03\x10\x0e\x5c\x0c\x07\x12"


def reasoning(data):
    """The streaming parser must agree with a plain reading of the whole text."""
    family, options, length = data[:3].ljust(3, b"\0")
    start, end = tags = THINK[family % 2]
    text = data[3:].decode(errors="ignore").translate({1: start, 2: end, 3: end[:-1], 4: "<tool_call>"})
    opened, constraint = bool(options & 2), list(TextConstraint)[(options >> 2) % 3]
    tokens = THINK_TOKENS[tags] if options & 1 else NO_SPECIAL_TOKENS
    form = OutputFormat(tokens, ReasoningParser(start, end, opened), text=constraint)

    thought, rest = "", text
    if opened or text.lstrip().startswith(tags):
        thought, _, rest = (text if opened else text.lstrip().removeprefix(start)).partition(end)
        rest = rest if constraint is TextConstraint.EXACT else rest.lstrip()
    assert parse(form, text) == parse(form, text, 1 + length % 8) == (thought.strip(), rest, [], 0)

    with_tools = OutputFormat(tokens, form.reasoning_parser, xml_tool_parsers.SARVAM, text=constraint)
    assert parse(with_tools, text) == parse(with_tools, text, 1 + length % 8), "streamed differs from whole"


def reasoning_seeds():
    for options in range(12):
        for text in (" \1 a < b \n\2\n\n सोच \2", "\2 a\1", "a\3 \4clock</tool_call> b", "<think></think>"):
            yield bytes([options // 3, options, options]) + text.encode()
