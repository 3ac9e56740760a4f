"""Structured output: builds the llguidance grammar for a request's constraint, tools and reasoning budget."""

import functools
import re
from collections.abc import Collection

import llguidance
from llguidance.gbnf_to_lark import gbnf_to_lark

from crossfeed.cluster.tokenizer import limits
from crossfeed.cluster.tokenizer.chat.lark import ANY_TOKENS, LarkBuilder, any_token_except, quote
from crossfeed.cluster.tokenizer.chat.output_parser import OutputFormat, TextConstraint
from crossfeed.cluster.tokenizer.chat.tool_parsers.schema import check_references
from crossfeed.core.errors import RequestError
from crossfeed.proto import inference_pb2 as pb

_LINE_BREAKS = r"/\n{1,3}/?"  # that models write after reasoning, and before calls
_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)


def text_constraint_of(constraint: pb.Constraint) -> TextConstraint:
    return {None: TextConstraint.FREE, "json_schema": TextConstraint.JSON}.get(
        constraint.WhichOneof("kind"), TextConstraint.EXACT
    )


def build_grammar(
    output_format: OutputFormat, constraint: pb.Constraint, eos_token_ids: Collection[int]
) -> str:
    """Returns the grammar, or "" for unconstrained output. Raises RequestError; only compiling finds every error."""
    lark, reasoning = LarkBuilder(output_format.special_tokens), output_format.reasoning_parser
    block = _block_within_budget(output_format, eos_token_ids)
    if not output_format.constrained:
        if not (reasoning and block):
            return ""
        if reasoning.opened:
            return lark.grammar(f"{block} {ANY_TOKENS}")
        start = _single_token(output_format, reasoning.start_tag)
        return lark.grammar(f"{any_token_except([start])}* (<[{start}]> {block} {ANY_TOKENS})?")
    try:
        content = _content_rule(lark, output_format, constraint)
    except RecursionError:
        raise RequestError("a tool's schema has too long a chain of references") from None
    return lark.grammar(f"{reasoning.rule(lark, block)} {content}" if reasoning else content)


def _block_within_budget(output_format: OutputFormat, eos_token_ids: Collection[int]) -> str:
    """The reasoning and its end tag, or "" without a budget. Unlike `max_tokens=`, this can roll drafts back."""
    reasoning, budget = output_format.reasoning_parser, output_format.reasoning_budget
    if reasoning is None or budget is None:
        return ""
    end = f"<[{_single_token(output_format, reasoning.end_tag)}]>"
    thought = any_token_except([*output_format.special_tokens.stand_ins, *eos_token_ids])
    return f"{thought}{{0,{budget}}} {end}" if budget else end


def _single_token(output_format: OutputFormat, tag: str) -> int:
    match output_format.special_tokens.split(tag):
        case [int(token_id)]:
            return token_id
    raise RequestError(f"thinking_token_budget needs a tokenizer that has {tag} as one token")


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
        return parser.text_or_calls_rule(lark, calls)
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
    if constraint.HasField("grammar"):
        return lark.nested(_as_lark(constraint.grammar))
    texts = constraint.choice.texts
    limits.check_count("texts to choose from", len(texts), limits.ALTERNATIVES)
    if not texts or not all(texts):
        raise RequestError("a choice needs at least one text, and none may be empty")
    return lark.terminal(" | ".join(map(quote, texts)))


@functools.lru_cache(16)  # a request's prompts share it
def _as_lark(grammar: str) -> str:
    limits.check_count("bytes in the grammar", len(grammar.encode()), limits.CFG_BYTES)
    if not _GBNF_RULE.search(grammar):
        return grammar
    limits.check_count(
        "rules in the grammar", grammar.count("::="), limits.GBNF_RULES
    )  # converting is quadratic
    try:
        return gbnf_to_lark(grammar)
    except Exception as error:  # the converter has no error class of its own
        cause = str(error).partition("\n")[0][:200]
        raise RequestError(f"the grammar is not valid GBNF: {cause}") from None
