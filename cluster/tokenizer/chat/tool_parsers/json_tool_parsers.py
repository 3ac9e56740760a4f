"""Tool parsers for formats with JSON arguments: Granite, Hermes, and DeepSeek V3 and V3.1."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from crossfeed.cluster.tokenizer.chat.conversation import AssistantToolCall, ToolDefinition
from crossfeed.cluster.tokenizer.chat.lark import LarkBuilder
from crossfeed.cluster.tokenizer.chat.scanner import ParseSteps, TagScanner, TrimmingSink
from crossfeed.cluster.tokenizer.chat.tool_parsers import ToolCallSink, ToolParser, repeated
from crossfeed.cluster.tokenizer.chat.tool_parsers.schema import ValueSchema, dump

# DeepSeek spells its tokens with full-width bars.
_CALLS_BEGIN, _CALLS_END, _CALL_BEGIN, _CALL_END, _SEPARATOR = (
    f"<\uff5ctool▁{name}\uff5c>" for name in ("calls▁begin", "calls▁end", "call▁begin", "call▁end", "sep")
)


class GraniteToolParser(ToolParser):
    """`<|tool_call|>[{"name": ..., "arguments": {...}}, ...]`. Granite 3.1 also opens with `<tool_call>`."""

    start_tags = tags = ("<|tool_call|>", "<tool_call>")

    def read(self, scanner: TagScanner, out: ToolCallSink, tag: str) -> ParseSteps[None]:
        listed = yield from scanner.accept("[")
        while (yield from scanner.accept("{")):
            yield from read_named_object(scanner, out)
            yield from scanner.accept(",")
        if listed:
            yield from scanner.accept("]")

    def rule(self, lark: LarkBuilder, tools: Sequence[ToolDefinition], parallel: bool) -> str:
        return '"[" ' + repeated(named_object_rule(lark, tools), parallel, '", "') + ' "]"'

    def write(self, calls: Sequence[AssistantToolCall]) -> str:
        return self.start_tags[0] + dump([{"name": call.name, "arguments": call.arguments} for call in calls])


class HermesToolParser(ToolParser):
    """`<tool_call>{"name": ..., "arguments": {...}}</tool_call>` for each call, as in Granite 4 and Qwen."""

    start_tags = ("<tool_call>",)
    tags = ("<tool_call>", "</tool_call>")

    def read(self, scanner: TagScanner, out: ToolCallSink, tag: str) -> ParseSteps[None]:
        if (yield from scanner.accept("{")):
            yield from read_named_object(scanner, out)
        yield from scanner.until(("</tool_call>",), TrimmingSink(out.add_stray_text))

    def rule(self, lark: LarkBuilder, tools: Sequence[ToolDefinition], parallel: bool) -> str:
        call = " ".join([lark.literal("\n"), named_object_rule(lark, tools), lark.literal("\n</tool_call>")])
        return repeated(call, parallel, lark.literal("\n<tool_call>"))


@dataclass(frozen=True)
class DeepSeekV3ToolParser(ToolParser):
    """Each call is a name and its arguments between two tokens. The versions differ in the text around these."""

    before_name: str
    after_name: str
    after_arguments: str
    between_calls: str

    start_tags = (_CALLS_BEGIN,)
    recovery_tags = (_CALL_BEGIN,)
    tags = (_CALLS_BEGIN, _CALLS_END, _CALL_BEGIN, _CALL_END, _SEPARATOR)

    def read(self, scanner: TagScanner, out: ToolCallSink, tag: str) -> ParseSteps[None]:
        while tag != _CALLS_END:
            if tag == _CALL_BEGIN:
                yield from self._read_call(scanner, out)
            tag = yield from scanner.until((_CALL_BEGIN, _CALLS_END), TrimmingSink(out.add_stray_text))

    def _read_call(self, scanner: TagScanner, out: ToolCallSink) -> ParseSteps[None]:
        name, tag = yield from scanner.collect(_SEPARATOR, _CALL_END)
        if self.before_name and tag != _CALL_END:  # that was the tool's type
            name, tag = yield from scanner.collect("\n", _CALL_END)
            yield from scanner.accept("```json")
        out.begin_call(name.strip())
        if tag != _CALL_END:
            if (yield from scanner.peek()) == "{":
                yield from scanner.json_value(out.add_arguments)
            yield from scanner.until((_CALL_END, f"```{_CALL_END}"), TrimmingSink(out.add_stray_text))
        out.end_call()

    def rule(self, lark: LarkBuilder, tools: Sequence[ToolDefinition], parallel: bool) -> str:
        heads = lark.either(
            f"{lark.literal(self._head(tool.name))} {arguments_rule(lark, tool)}" for tool in tools
        )
        call = f"{heads} {lark.literal(self.after_arguments + _CALL_END)}"
        return f"{repeated(call, parallel, lark.literal(self.between_calls))} {lark.literal(_CALLS_END)}"

    def describe(self, tools: Sequence[ToolDefinition]) -> str:
        listing = "".join(
            f"### {tool.name}\nDescription: {tool.description}\n\nParameters: {dump(tool.parameters)}\n\n"
            for tool in tools
        )
        return (
            f"## Tools\nThese tools are available:\n\n{listing}"
            f"To use a tool, write exactly this:\n{self._block([('NAME', 'ARGUMENTS')])}\n\n"
            "NAME is one of the names above, and ARGUMENTS is a JSON object that fits the tool's parameters. "
            "Several calls may follow each other in one block."
        )

    def write(self, calls: Sequence[AssistantToolCall]) -> str:
        return self._block([(call.name, dump(call.arguments)) for call in calls])

    def _head(self, name: str) -> str:
        return _CALL_BEGIN + self.before_name + name + self.after_name

    def _block(self, calls: list[tuple[str, str]]) -> str:
        texts = (self._head(name) + arguments + self.after_arguments + _CALL_END for name, arguments in calls)
        return _CALLS_BEGIN + self.between_calls.join(texts) + _CALLS_END


DEEPSEEK_V3 = DeepSeekV3ToolParser(f"function{_SEPARATOR}", "\n```json\n", "\n```", "\n")  # also V2.5 and R1
DEEPSEEK_V31 = DeepSeekV3ToolParser("", _SEPARATOR, "", "")


def arguments_rule(lark: LarkBuilder, tool: ToolDefinition) -> str:
    """The arguments' grammar. As in the XML formats, it allows no extra key unless the schema asks for one."""
    members, known = ValueSchema.of(tool.parameters).members, tool.parameters.get("properties")
    closed = members is not None and isinstance(known, dict) and members.keys() <= known.keys()
    return lark.json(
        {"type": "object", **({"additionalProperties": False} if closed else {}), **tool.parameters}
    )


def named_object_rule(lark: LarkBuilder, tools: Sequence[ToolDefinition], key: str = "arguments") -> str:
    heads = ((lark.literal(f'{{"name": "{tool.name}", "{key}": '), tool) for tool in tools)
    return lark.either(f'{head} {arguments_rule(lark, tool)} "}}"' for head, tool in heads)


def read_named_object(scanner: TagScanner, out: ToolCallSink) -> ParseSteps[None]:
    """Reads a call from after its opening brace. Arguments that precede the name are buffered."""
    named, streamed, members = False, False, {}
    while (yield from scanner.peek()) == '"':
        key = _unquoted((yield from _collect_value(scanner)))
        yield from scanner.accept(":")
        if (
            named
            and not streamed
            and key in ("arguments", "parameters")
            and (yield from scanner.peek()) == "{"
        ):
            streamed = True
            yield from scanner.json_value(out.add_arguments)
        else:
            members[key] = yield from _collect_value(scanner)
        if key == "name" and not named:
            named = True
            out.begin_call(_unquoted(members[key]))
        yield from scanner.accept(",")
    yield from scanner.accept("}")
    if not named:
        out.add_stray_text("{" + ", ".join(f"{dump(key)}: {value}" for key, value in members.items()) + "}")
        return
    written = members.get("arguments") or members.get("parameters", "")
    if not streamed and written.strip() != "null":
        out.add_arguments(_unquoted(written))  # models sometimes write a string that holds the JSON
    out.end_call()


def _collect_value(scanner: TagScanner) -> ParseSteps[str]:
    pieces: list[str] = []
    yield from scanner.json_value(pieces.append)
    return scanner.plain("".join(pieces))


def _unquoted(text: str) -> str:
    with suppress(ValueError):
        if text.startswith('"'):
            return str(json.loads(text)).encode().decode()
    return text
