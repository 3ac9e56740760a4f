"""Describes the invalid fields of a JSON body in one error, under the names that its API has for them."""

import difflib
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager

from pydantic import ValidationError

from crossfeed.core.errors import RequestError

# Other APIs' names for a chat completion's fields.
_OUR_NAMES = {
    **dict.fromkeys(("max_new_tokens", "max_output_tokens", "max_completion_tokens"), "max_tokens"),
    **dict.fromkeys(("n_predict", "num_predict", "max_tokens_to_sample", "max_gen_len"), "max_tokens"),
    **dict.fromkeys(("stop_sequences", "stop_strings", "stop_words"), "stop"),
    **dict.fromkeys(("enable_thinking", "thinking", "think", "reasoning"), "reasoning_effort"),
    **dict.fromkeys(("random_seed", "sampling_seed"), "seed"),
    "functions": "tools",
    "function_call": "tool_choice",
    "format": "response_format",
    "repeat_penalty": "repetition_penalty",
    "num_return_sequences": "n",
    "do_sample": "temperature",
    "input_ids": "prompt",
}


def describe_fields(
    error: ValidationError,
    known: Collection[str],
    renamed: Mapping[str, str],
    refused: Sequence[tuple[str, str]],
) -> RequestError:
    """Names every unknown field, or else the first invalid one. `known` has the body's own fields."""
    problems = error.errors(include_url=False, include_input=False)
    unknown = [_path(each["loc"]) for each in problems if each["type"] == "extra_forbidden"]
    if unknown or refused:
        return refuse_fields([*refused, *((name, _advice(name, known, renamed)) for name in unknown)])
    # Of a union's errors, the deepest says most.
    problem = max(
        (p for p in problems if p["loc"][:1] == problems[0]["loc"][:1]), key=lambda p: len(p["loc"])
    )
    path = _path(problem["loc"])
    return RequestError(f"{path or 'the body'}: {problem['msg']}", param=path or None)


def refuse_fields(fields: Sequence[tuple[str, str]]) -> RequestError:
    """`fields` has each name, and the advice that follows it."""
    message = "; ".join(f"{name} is not supported{advice}" for name, advice in fields)
    return RequestError(message, param=",".join(name for name, _ in fields))


@contextmanager
def renaming_fields(renamed: Mapping[str, str]) -> Iterator[None]:
    """The shared request path knows fields by a chat completion's names. This gives its errors the client's."""
    try:
        yield
    except RequestError as error:
        if error.is_client_error:
            error.param = error.param and renamed.get(error.param, error.param)
            # Without an underscore, a field's name is also an ordinary word.
            error.args = (re.sub(r"\b[a-z]+_\w+", lambda name: renamed.get(name[0], name[0]), str(error)),)
        raise


def _advice(name: str, known: Collection[str], renamed: Mapping[str, str]) -> str:
    ours = _OUR_NAMES.get(name, name)
    ours = renamed.get(ours, ours)
    if ours != name and ours.partition(".")[0] in known:
        return f": use {ours}"
    similar = "." not in name and difflib.get_close_matches(name.lower(), known, 1, 0.8)
    return f": did you mean {similar[0]}?" if similar else ""


def _path(location: Sequence[int | str]) -> str:
    """Leaves out the steps that pydantic adds for a union's members."""
    first, rest = location[:1], (step for step in location[1:] if "[" not in str(step))
    return ".".join(str(step)[:64] for step in (*first, *rest)).encode(errors="replace").decode()
