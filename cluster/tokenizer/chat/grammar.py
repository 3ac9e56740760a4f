"""Structured output: builds the llguidance grammar for a request's constraint and tools."""

import llguidance

from crossfeed.cluster.tokenizer import limits
from crossfeed.cluster.tokenizer.chat.lark import ANY_TEXT, LarkBuilder, quote
from crossfeed.cluster.tokenizer.chat.output_parser import OutputFormat, TextConstraint
from crossfeed.cluster.tokenizer.chat.tool_parsers.schema import check_references
from crossfeed.core.errors import RequestError
from crossfeed.proto import inference_pb2 as pb

_LINE_BREAKS = r"/\n{1,3}/?"  # that models write after reasoning, and before calls


def text_constraint_of(constraint: pb.Constraint) -> TextConstraint:
    return {None: TextConstraint.FREE, "json_schema": TextConstraint.JSON}.get(
        constraint.WhichOneof("kind"), TextConstraint.EXACT
    )


def build_grammar(output_format: OutputFormat, constraint: pb.Constraint) -> str:
    """Returns the grammar, or "" for unconstrained output. Raises RequestError; only compiling finds every error."""
    if not output_format.constrained:
        return ""
    lark = LarkBuilder(output_format.special_tokens)
    try:
        content = _content_rule(lark, output_format, constraint)
    except RecursionError:
        raise RequestError("a tool's schema has too long a chain of references") from None
    reasoning = output_format.reasoning_parser
    return lark.grammar(f"{reasoning.rule(lark)} {content}" if reasoning else content)


def _content_rule(lark: LarkBuilder, output_format: OutputFormat, constraint: pb.Constraint) -> str:
    breaks = "" if output_format.text is TextConstraint.EXACT else _LINE_BREAKS
    gap, call_gap = (breaks, "") if output_format.reasoning_parser else ("", breaks)
    if (parser := output_format.tool_parser) is None:
        return f"{gap} {_constraint_rule(lark, constraint)}"
    for tool in output_format.tools:
        check_references(f"the schema of tool {tool.name}", tool.parameters)
    calls = lark.either([parser.rule(lark, output_format.tools, output_format.parallel_calls)])
    only_calls = f"{call_gap} {lark.literal(parser.start_tags[0])} {calls}"
    if output_format.requires_call:
        return f"{gap} {only_calls}"
    if output_format.text is TextConstraint.FREE:
        return lark.either([ANY_TEXT, *(f"{lark.text_until(tag)} {calls}" for tag in parser.start_tags)])
    return f"{gap} {lark.either([only_calls, _constraint_rule(lark, constraint)])}"


def _constraint_rule(lark: LarkBuilder, constraint: pb.Constraint) -> str:
    if constraint.HasField("json_schema"):
        schema = limits.parse_object("the JSON schema", constraint.json_schema, limits.SCHEMA_BYTES)
        check_references("the JSON schema", schema)
        return lark.json(schema)
    if constraint.HasField("regex"):
        limits.check_count("bytes in the regex", len(constraint.regex.encode()), limits.SCHEMA_BYTES)
        if not constraint.regex:
            raise RequestError("the regex is empty")
        return lark.terminal(f"/{llguidance.regex_to_lark(constraint.regex, '')}/")
    texts = constraint.choice.texts
    limits.check_count("texts to choose from", len(texts), limits.ALTERNATIVES)
    if not texts or not all(texts):
        raise RequestError("a choice needs at least one text, and none may be empty")
    return lark.terminal(" | ".join(map(quote, texts)))
