"""MiniMax M3's tool parser. Objects and arrays are nested XML elements, and every tag has a prefix."""

from collections.abc import Sequence

from crossfeed.cluster.tokenizer import limits
from crossfeed.cluster.tokenizer.chat.conversation import ToolDefinition
from crossfeed.cluster.tokenizer.chat.lark import LarkBuilder
from crossfeed.cluster.tokenizer.chat.scanner import ParseSteps, TagScanner, TrimmingSink
from crossfeed.cluster.tokenizer.chat.tool_parsers import ToolCallSink, ToolParser, repeated
from crossfeed.cluster.tokenizer.chat.tool_parsers.schema import ValueSchema, dump
from crossfeed.cluster.tokenizer.chat.tool_parsers.xml_tool_parsers import (
    members_of,
    stream_string,
    value_rule,
)

TAG_PREFIX = "]<]minimax[>["

_BLOCK_END = f"{TAG_PREFIX}</tool_call>"
_INVOKE = f'{TAG_PREFIX}<invoke name="'


class MiniMaxM3ToolParser(ToolParser):
    """`<invoke name="f"><city>Pune</city><days><item>1</item></days></invoke>`, in a `<tool_call>` block."""

    start_tags = (f"{TAG_PREFIX}<tool_call>",)
    recovery_tags = (_INVOKE,)
    tags = (*start_tags, _BLOCK_END)

    def read(self, scanner: TagScanner, out: ToolCallSink, tag: str) -> ParseSteps[None]:
        while tag != _BLOCK_END:
            if tag == _INVOKE:
                name, _ = yield from scanner.collect('">')
                schema = out.begin_call(name.strip())
                _, child = yield from _next_tag(scanner)
                yield from _read_children(scanner, out, schema, child, depth=0)
                out.end_call()
            tag = yield from scanner.until((_INVOKE, _BLOCK_END), TrimmingSink(out.add_stray_text))

    def rule(self, lark: LarkBuilder, tools: Sequence[ToolDefinition], parallel: bool) -> str:
        rules = _ElementRules(lark)
        call = lark.either(
            " ".join(
                [
                    rules.prefix,
                    lark.literal(f'<invoke name="{tool.name}">'),
                    rules.members(ValueSchema.of(tool.parameters), members_of(tool)),
                    lark.literal("</invoke>\n"),
                ]
            )
            for tool in tools
        )
        return " ".join(
            [lark.literal("\n"), repeated(call, parallel), rules.prefix, lark.literal("</tool_call>")]
        )


def _next_tag(scanner: TagScanner) -> ParseSteps[tuple[str, str]]:
    """Returns the text before the next tag, and the text between the tag's angle brackets."""
    text, _ = yield from scanner.collect(f"{TAG_PREFIX}<")
    tag, _ = yield from scanner.collect(">")
    return text, tag


def _read_children(
    scanner: TagScanner, out: ToolCallSink, schema: ValueSchema, tag: str, depth: int
) -> ParseSteps[None]:
    """Reads an array or an object, from its first child's `tag` to its own closing tag."""
    types = schema.types
    is_array = bool(depth) and ("object" not in types and (tag == "item" or "array" in types))
    out.add_arguments("[" if is_array else "{")
    separator = ""
    while not tag.startswith("/"):
        out.add_arguments(separator if is_array else f"{separator}{dump(tag)}: ")
        yield from _read_element(scanner, out, schema.item() if is_array else schema.member(tag), depth + 1)
        separator = ", "
        _, tag = yield from _next_tag(scanner)
    out.add_arguments("]" if is_array else "}")


def _read_element(
    scanner: TagScanner, out: ToolCallSink, schema: ValueSchema, depth: int
) -> ParseSteps[None]:
    """Reads an element from after its opening tag."""
    if (schema.is_raw_string(out.constrained) and not schema.nullable) or depth > limits.JSON_DEPTH:
        yield from stream_string(scanner, out, f"{TAG_PREFIX}</")
        yield from scanner.collect(">")
        return
    text, tag = yield from _next_tag(scanner)
    is_empty_container = (
        not text.strip() and schema.types & {"array", "object"} and "string" not in schema.types
    )
    if is_empty_container or not tag.startswith("/"):
        yield from _read_children(scanner, out, schema, tag, depth)
    else:
        out.add_arguments(schema.to_json(text, out.constrained))


class _ElementRules:
    """Builds the elements' grammar. The rule for an element's content ends with its closing tag's prefix."""

    def __init__(self, lark: LarkBuilder) -> None:
        self._lark = lark
        self._contents: dict[tuple[int, bool], str] = {}  # so that a schema may refer to itself
        self.prefix = lark.literal(TAG_PREFIX)

    def members(self, schema: ValueSchema, members: dict[str, bool]) -> str:
        elements = (
            self._element(key, schema.member(key)) + ("" if required else "?")
            for key, required in members.items()
        )
        return " ".join([*elements, self.prefix])

    def _element(self, key: str, schema: ValueSchema) -> str:
        lark, identity = self._lark, (schema.identity, schema.nullable)
        if identity not in self._contents:
            self._contents[identity] = lark.name()
            lark.define(self._contents[identity], self._content(schema))
        return f"({self.prefix} {lark.literal(f'<{key}>')} {self._contents[identity]} {lark.literal(f'</{key}>')})"

    def _content(self, schema: ValueSchema) -> str:
        if schema.members and schema.types == {"object"}:
            content = self.members(schema, schema.members)
        elif counts := schema.item_counts:
            min_items, max_items = counts
            item = self._element("item", schema.item())
            content = f"{item}{{{min_items},{'' if max_items is None else max_items}}} {self.prefix}"
        else:
            content = value_rule(self._lark, schema, TAG_PREFIX)
        return f"{content} | {self._lark.literal('null' + TAG_PREFIX)}" if schema.nullable else content
