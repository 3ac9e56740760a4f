"""MiniMax M3's format, in which objects and arrays are elements too, and a mark comes before every tag."""

from collections.abc import Sequence

from crossfeed.cluster.tokenizer import limits
from crossfeed.cluster.tokenizer.chat.conversation import ToolDefinition
from crossfeed.cluster.tokenizer.chat.lark import Lark
from crossfeed.cluster.tokenizer.chat.scanner import Scanner, Steps, Trimmed
from crossfeed.cluster.tokenizer.chat.tool_parsers.base import CallSink, ToolParser, repeated
from crossfeed.cluster.tokenizer.chat.tool_parsers.schema import Schema, dump
from crossfeed.cluster.tokenizer.chat.tool_parsers.tagged_arguments import (
    members_of,
    stream_string,
    value_rule,
)

MARK = "]<]minimax[>["

_BLOCK_END = f"{MARK}</tool_call>"
_INVOKE = f'{MARK}<invoke name="'


class MiniMaxM3Calls(ToolParser):
    """`<invoke name="f"><city>Pune</city><days><item>1</item></days></invoke>`, in a `<tool_call>` block."""

    openers = (f"{MARK}<tool_call>",)
    tags = (*openers, _BLOCK_END)

    def read(self, scanner: Scanner, out: CallSink) -> Steps[None]:
        while (yield from scanner.until((_INVOKE, _BLOCK_END), Trimmed(out.add_stray))) == _INVOKE:
            name, _ = yield from scanner.collect('">')
            schema = out.begin_call(name.strip())
            _, tag = yield from _next_tag(scanner)
            yield from _read_children(scanner, out, schema, tag, depth=0)
            out.end_call()

    def rule(self, lark: Lark, tools: Sequence[ToolDefinition], several: bool) -> str:
        rules = _Rules(lark)
        call = lark.either(
            " ".join(
                [
                    rules.mark,
                    lark.literal(f'<invoke name="{tool.name}">'),
                    rules.members(Schema.of(tool.parameters), members_of(tool)),
                    lark.literal("</invoke>\n"),
                ]
            )
            for tool in tools
        )
        return " ".join(
            [lark.literal("\n"), repeated(call, several), rules.mark, lark.literal("</tool_call>")]
        )


def _next_tag(scanner: Scanner) -> Steps[tuple[str, str]]:
    """The text before it, and what is between its angle brackets."""
    text, _ = yield from scanner.collect(f"{MARK}<")
    tag, _ = yield from scanner.collect(">")
    return text, tag


def _read_children(scanner: Scanner, out: CallSink, schema: Schema, tag: str, depth: int) -> Steps[None]:
    """From the tag after an element's own, to its closing tag."""
    types = schema.types
    is_array = bool(depth) and ("object" not in types and (tag == "item" or "array" in types))
    out.add_arguments("[" if is_array else "{")
    lead = ""
    while not tag.startswith("/"):
        out.add_arguments(lead if is_array else f"{lead}{dump(tag)}: ")
        yield from _read_element(scanner, out, schema.item() if is_array else schema.member(tag), depth + 1)
        lead = ", "
        _, tag = yield from _next_tag(scanner)
    out.add_arguments("]" if is_array else "}")


def _read_element(scanner: Scanner, out: CallSink, schema: Schema, depth: int) -> Steps[None]:
    """From after its opening tag."""
    if (schema.is_bare(out.bound) and not schema.nullable) or depth > limits.JSON_DEPTH:
        yield from stream_string(scanner, out, f"{MARK}</")
        yield from scanner.collect(">")
        return
    text, tag = yield from _next_tag(scanner)
    is_empty_nest = not text.strip() and schema.types & {"array", "object"} and "string" not in schema.types
    if is_empty_nest or not tag.startswith("/"):
        yield from _read_children(scanner, out, schema, tag, depth)
    else:
        out.add_arguments(schema.to_json(text, out.bound))


class _Rules:
    """The rule for an element's content ends with the mark of its closing tag."""

    def __init__(self, lark: Lark) -> None:
        self._lark = lark
        self._contents: dict[tuple[int, bool], str] = {}  # so that a schema may refer to itself
        self.mark = lark.literal(MARK)

    def members(self, schema: Schema, members: dict[str, bool]) -> str:
        elements = (
            self._element(key, schema.member(key)) + ("" if required else "?")
            for key, required in members.items()
        )
        return " ".join([*elements, self.mark])

    def _element(self, key: str, schema: Schema) -> str:
        lark, identity = self._lark, (schema.identity, schema.nullable)
        if identity not in self._contents:
            self._contents[identity] = lark.name()
            lark.define(self._contents[identity], self._content(schema))
        return (
            f"({self.mark} {lark.literal(f'<{key}>')} {self._contents[identity]} {lark.literal(f'</{key}>')})"
        )

    def _content(self, schema: Schema) -> str:
        if schema.members and schema.types == {"object"}:
            content = self.members(schema, schema.members)
        elif counts := schema.item_counts:
            least, most = counts
            content = f"{self._element('item', schema.item())}{{{least},{'' if most is None else most}}} {self.mark}"
        else:
            content = value_rule(self._lark, schema, MARK)
        return f"{content} | {self._lark.literal('null' + MARK)}" if schema.nullable else content
