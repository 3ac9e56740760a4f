"""The grammar that holds an answer to a request's constraint and tools."""

import llguidance

from crossfeed.cluster.tokenizer import limits
from crossfeed.cluster.tokenizer.chat.lark import ANY_TEXT, Lark, quote
from crossfeed.cluster.tokenizer.chat.output_parser import OutputFormat, Reasoning, Text
from crossfeed.cluster.tokenizer.chat.tool_parsers.schema import check_references
from crossfeed.core.errors import RequestError
from crossfeed.proto import inference_pb2 as pb

_LINE_BREAKS = r"/\n{1,3}/?"  # that models write after reasoning, and before calls


def text_under(constraint: pb.Constraint) -> Text:
    return {None: Text.FREE, "json_schema": Text.JSON}.get(constraint.WhichOneof("kind"), Text.EXACT)


def write_grammar(form: OutputFormat, constraint: pb.Constraint) -> str:
    """Empty if the answer is free. Raises RequestError, but only compiling shows whether the grammar is valid."""
    if not form.bound:
        return ""
    lark = Lark(form.atoms)
    try:
        answer = _answer(lark, form, constraint)
    except RecursionError:
        raise RequestError("a tool's schema has too long a chain of references") from None
    return lark.grammar(f"{_reasoning(lark, form.reasoning)} {answer}" if form.reasoning else answer)


def _reasoning(lark: Lark, tags: Reasoning) -> str:
    thought = lark.text_until(tags.closer)
    return (
        thought if tags.opened else f"({lark.literal(tags.opener)} {thought} | {lark.literal(tags.closer)})?"
    )


def _answer(lark: Lark, form: OutputFormat, constraint: pb.Constraint) -> str:
    breaks = "" if form.text is Text.EXACT else _LINE_BREAKS
    gap, call_gap = (breaks, "") if form.reasoning else ("", breaks)
    if form.calls is None:
        return f"{gap} {_constrained(lark, constraint)}"
    for tool in form.tools:
        check_references(f"the schema of tool {tool.name}", tool.parameters)
    calls = lark.either([form.calls.rule(lark, form.tools, form.several_calls)])
    only_calls = f"{call_gap} {lark.literal(form.calls.openers[0])} {calls}"
    if form.must_call:
        return f"{gap} {only_calls}"
    if form.text is Text.FREE:
        return lark.either([ANY_TEXT, *(f"{lark.text_until(tag)} {calls}" for tag in form.calls.openers)])
    return f"{gap} {lark.either([only_calls, _constrained(lark, constraint)])}"


def _constrained(lark: Lark, constraint: pb.Constraint) -> str:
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
