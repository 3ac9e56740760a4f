"""Tool parsers for an XML element for each argument: DeepSeek V3.2 and V4, GLM, MiniMax M2, Qwen3-Coder, Sarvam."""

import ast
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from crossfeed.cluster.tokenizer.chat.conversation import AssistantToolCall, ToolDefinition
from crossfeed.cluster.tokenizer.chat.lark import LarkBuilder
from crossfeed.cluster.tokenizer.chat.scanner import ParseSteps, TagScanner, TrimmingSink
from crossfeed.cluster.tokenizer.chat.tool_parsers import ToolCallSink, ToolParser, repeated
from crossfeed.cluster.tokenizer.chat.tool_parsers.schema import ValueSchema, dump
from crossfeed.core.errors import RequestError

DSML = "\uff5cDSML\uff5c"  # with full-width bars

_AS_TEXT, _AS_JSON = ' string="true"', ' string="false"'
_DSML_OPEN, _DSML_CLOSE = f"<{DSML}", f"</{DSML}"
# The outer tag without its token: ordinary text, unless a DSML tag comes next.
_BARE_BLOCKS = [prefix + name for prefix in ("", "|DSML|") for name in ("tool_calls", "function_calls")]
_OUTER_TAG_NAME = re.compile(r"(?!invoke|parameter)[\w\s\uff5c|▁-]{0,32}")
_PYTHON_LITERAL = re.compile(r"\s*([\[{]|(True|False|None)\s*\Z)")


@dataclass(frozen=True)
class XmlToolParser(ToolParser):
    """A parser that is configured by its format's (start, end) tag pairs."""

    block: tuple[str, str]  # without an end if it holds only one call
    call: tuple[str, str]
    name_end: str
    key: tuple[str, str]
    value: tuple[str, str]
    before_value: str | None = ""  # None where it says whether the value is a string
    line_end: str = "\n"  # after a name, an argument and a call

    def __post_init__(self) -> None:
        object.__setattr__(self, "start_tags", self.block[:1])
        object.__setattr__(self, "tags", (*self.block, *self.call, *self.key, *self.value))

    def read(self, scanner: TagScanner, out: ToolCallSink, tag: str) -> ParseSteps[None]:
        if not self.block[1]:
            yield from self._read_call(scanner, out)
            return
        call_start, block_end = self.call[0], self.block[1]
        while tag != block_end:
            if tag == call_start:
                yield from self._read_call(scanner, out)
            tag = yield from scanner.until((call_start, block_end), TrimmingSink(out.add_stray_text))

    def _read_call(self, scanner: TagScanner, out: ToolCallSink) -> ParseSteps[None]:
        next_tags = (self.key[0], self.call[1])
        yield from scanner.peek()
        name, tag = yield from scanner.collect(self.name_end, *next_tags)
        schema = out.begin_call(name.strip())
        if tag == self.name_end:
            tag = yield from scanner.until(next_tags, TrimmingSink(out.add_stray_text))
        separator = "{"
        while tag == self.key[0]:
            key, kind = yield from self._read_key(scanner)
            out.add_arguments(f"{separator}{dump(key)}: ")
            yield from self._read_value(scanner, out, schema.member(key), kind)
            separator = ", "
            tag = yield from scanner.until(next_tags, TrimmingSink(out.add_stray_text))
        out.add_arguments("{}" if separator == "{" else "}")
        out.end_call()

    def _read_key(self, scanner: TagScanner) -> ParseSteps[tuple[str, str]]:
        """Reads up to a value. Returns its key, and the text between the two."""
        key, _ = yield from scanner.collect(self.key[1])
        kind, _ = yield from scanner.collect(self.value[0])
        return key, kind

    def _value_ends(self, constrained: bool) -> tuple[str, ...]:
        return self.value[1:]

    def _read_value(
        self, scanner: TagScanner, out: ToolCallSink, schema: ValueSchema, kind: str
    ) -> ParseSteps[None]:
        ends = self._value_ends(out.constrained)
        if kind == _AS_JSON:
            schema = ValueSchema.of({})
        if kind == _AS_TEXT or (schema.is_raw_string(out.constrained) and not schema.nullable):
            yield from stream_string(scanner, out, *ends)
        else:
            text, _ = yield from scanner.collect(*ends)
            out.add_arguments(self._to_json(text, schema, out.constrained))

    def _to_json(self, text: str, schema: ValueSchema, constrained: bool) -> str:
        return schema.to_json(text, constrained)

    def rule(self, lark: LarkBuilder, tools: Sequence[ToolDefinition], parallel: bool) -> str:
        call = lark.either(self._call_rule(lark, tool) for tool in tools)
        if not self.block[1]:
            return repeated(call, parallel, lark.literal(self.line_end + self.block[0]))
        newline = lark.literal("\n")
        return f"{newline} {repeated(f'{call} {newline}', parallel)} {lark.literal(self.block[1])}"

    def _call_rule(self, lark: LarkBuilder, tool: ToolDefinition) -> str:
        schema, members = ValueSchema.of(tool.parameters), members_of(tool)
        arguments = [
            self._argument_rule(lark, key, schema.member(key)) + ("" if required else "?")
            for key, required in members.items()
        ]
        if self.line_end and not any(members.values()):  # DeepSeek writes an empty line for no arguments
            arguments.insert(0, lark.literal("\n") + "?")
        return " ".join([lark.literal(self._head(tool.name)), *arguments, lark.literal(self.call[1])])

    def _argument_rule(self, lark: LarkBuilder, key: str, schema: ValueSchema) -> str:
        raw, newline = schema.is_raw_string(constrained=True), lark.literal(self.line_end)
        choices = [f"{lark.literal(self._key(key, raw))} {value_rule(lark, schema, self.value[1])} {newline}"]
        if raw and schema.nullable:
            null = lark.literal("null" + self.value[1])
            choices.append(f"{lark.literal(self._key(key, False))} {null} {newline}")
        return lark.either(choices)

    def write(self, calls: Sequence[AssistantToolCall]) -> str:
        texts = [self._head(call.name) + self._arguments(call) + self.call[1] for call in calls]
        if not self.block[1]:
            return self.line_end.join(self.block[0] + text for text in texts)
        return "\n".join([self.block[0], *texts, self.block[1]])

    def _arguments(self, call: AssistantToolCall) -> str:
        lines = (
            self._key(key, isinstance(value, str)) + (value if isinstance(value, str) else dump(value))
            for key, value in call.arguments.items()
        )
        return self.line_end.join(line + self.value[1] for line in lines) + self.line_end

    def _head(self, name: str) -> str:
        return self.call[0] + name + self.name_end.rstrip("\n") + self.line_end

    def _key(self, key: str, raw: bool) -> str:
        kind = (_AS_TEXT if raw else _AS_JSON) if self.before_value is None else self.before_value
        return self.key[0] + key + self.key[1] + kind + self.value[0]


class DsmlToolParser(XmlToolParser):
    """DeepSeek V3.2 and V4, which sometimes omit or misspell the outer tag. Any DSML tag starts a block."""

    recovery_tags = (_DSML_OPEN, _DSML_CLOSE, *(f"<{name}>\n{_DSML_OPEN}" for name in _BARE_BLOCKS))

    def read(self, scanner: TagScanner, out: ToolCallSink, tag: str) -> ParseSteps[None]:
        dsml_tags, bare_ends = (_DSML_OPEN, _DSML_CLOSE), tuple(f"</{name}>" for name in _BARE_BLOCKS)
        while tag not in bare_ends:
            if tag.endswith(_DSML_OPEN) and (yield from scanner.accept('invoke name="')):
                yield from self._read_call(scanner, out)
            elif tag.endswith(dsml_tags):
                name, end = yield from scanner.collect(">", "\n", *dsml_tags)
                if not _OUTER_TAG_NAME.fullmatch(name):
                    out.add_stray_text(tag + name + ("" if end in dsml_tags else end))
                if end in dsml_tags:
                    tag = end
                    continue
                if tag == _DSML_CLOSE:
                    return
            tag = yield from scanner.until(dsml_tags + bare_ends, TrimmingSink(out.add_stray_text))


class Qwen3CoderToolParser(XmlToolParser):
    """Each call has a block of its own. A value has a line break on each side, which models sometimes omit."""

    recovery_tags = ("<function=",)

    def _to_json(self, text: str, schema: ValueSchema, constrained: bool) -> str:
        """The template writes True, False and None as Python does, and some revisions lists too."""
        if not constrained and _PYTHON_LITERAL.match(text) and not _is_json(text):
            with suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
                if schema.allows_type_of(value := ast.literal_eval(text.strip())):
                    return dump(value)
        return super()._to_json(text, schema, constrained)

    def _read_key(self, scanner: TagScanner) -> ParseSteps[tuple[str, str]]:
        key, _ = yield from scanner.collect(self.key[1])
        yield from scanner.skip_line_break()
        return key, ""

    def _value_ends(self, constrained: bool) -> tuple[str, ...]:
        return self.value[1:] if constrained else (self.value[1], self.value[1].lstrip())

    def rule(self, lark: LarkBuilder, tools: Sequence[ToolDefinition], parallel: bool) -> str:
        return repeated(
            super().rule(lark, tools, parallel=False), parallel, lark.literal("\n" + self.block[0])
        )


def _is_json(text: str) -> bool:
    with suppress(ValueError, RecursionError):
        json.loads(text)
        return True
    return False


def _invoke_parser(
    kind: type[XmlToolParser], block: str, prefix: str, before_value: str | None
) -> XmlToolParser:
    return kind(
        block=(f"<{block}>", f"</{block}>"),
        call=(f'<{prefix}invoke name="', f"</{prefix}invoke>"),
        name_end='">',
        key=(f'<{prefix}parameter name="', '"'),
        value=(">", f"</{prefix}parameter>"),
        before_value=before_value,
    )


DEEPSEEK_V32 = _invoke_parser(DsmlToolParser, f"{DSML}function_calls", DSML, None)
DEEPSEEK_V4 = _invoke_parser(DsmlToolParser, f"{DSML}tool_calls", DSML, None)
MINIMAX_M2 = _invoke_parser(XmlToolParser, "minimax:tool_call", "", "")
SARVAM = XmlToolParser(
    block=("<tool_call>", ""),
    call=("", "</tool_call>"),
    name_end="\n",
    key=("<arg_key>", "</arg_key>"),
    value=("<arg_value>", "</arg_value>"),
    before_value="\n",
)  # also GLM-4.5 and 4.6
GLM_47 = replace(SARVAM, before_value="", line_end="")  # also GLM-5
QWEN3_CODER = Qwen3CoderToolParser(
    block=("<tool_call>", "</tool_call>"),
    call=("<function=", "</function>"),
    name_end=">",
    key=("<parameter=", ">"),
    value=("\n", "\n</parameter>"),
)


def stream_string(scanner: TagScanner, out: ToolCallSink, *ends: str) -> ParseSteps[None]:
    """Turns a raw string into JSON as it arrives."""
    out.add_arguments('"')
    yield from scanner.until(ends, lambda text: out.add_arguments(dump(scanner.plain(text))[1:-1]))
    out.add_arguments('"')


def value_rule(lark: LarkBuilder, schema: ValueSchema, end: str) -> str:
    """The grammar of a value without child elements, and of its end tag."""
    if schema.options:
        return lark.either(lark.literal(option + end) for option in schema.options)
    if schema.is_raw_string(constrained=True):
        return lark.text_until(end)
    return f"{lark.json(schema.standalone())} {lark.literal(end)}"


def members_of(tool: ToolDefinition) -> dict[str, bool]:
    members = ValueSchema.of(tool.parameters).members
    if members is None:
        raise RequestError(
            f"this model cannot be constrained to the schema of tool {tool.name}: at its top level it may have only "
            "type, properties, required and additionalProperties"
        )
    return members
