"""`crossfeed verify`."""

import dataclasses
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import crossfeed
from crossfeed.cluster.cli import options
from crossfeed.cluster.cli.connection import Connection, connected, read_key
from crossfeed.core.errors import SetupError
from crossfeed.core.files import read_text

if TYPE_CHECKING:
    from crossfeed.cluster.bench.verify import Comparison

_VERSION = 1
_TOLERANCE = 0.25
_TITLE_CHARACTERS = 30
_ROW = "{:>8} {:>9} {:>5} {:>11}  {}"


@connected
def verify(
    connection: Connection,
    against: Annotated[
        str | None, Option(metavar="URL", help="An OpenAI-compatible server with the same checkpoint.")
    ] = None,
    with_itself: Annotated[
        bool, Option("--self", help="Check determinism: this cluster alone against itself under load.")
    ] = False,
    against_model: Annotated[
        str | None, Option(help="Its name there.", show_default="the first listed")
    ] = None,
    against_key_file: Annotated[Path | None, Option(metavar="FILE", help="Holds that server's key.")] = None,
    prompts: Annotated[
        Path | None, Option(metavar="FILE", help="One a line.", show_default="built in")
    ] = None,
    max_tokens: Annotated[int, Option(min=1, help="Output tokens for each prompt.")] = 32,
    tolerance: Annotated[
        float | None,
        Option(min=0, help="How far two log-probabilities may differ.", show_default=str(_TOLERANCE)),
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Check this cluster's tokens and log-probabilities against another server's, or against its own under load."""
    from crossfeed.cluster.bench.verify import PROMPTS

    if with_itself == (against is not None):
        raise SetupError("give either --against URL or --self")
    texts = PROMPTS if prompts is None else _read_prompts(prompts)
    if against is not None:
        tolerance = _TOLERANCE if tolerance is None else tolerance
        _verify_against(
            connection, against, against_model, against_key_file, texts, max_tokens, tolerance, as_json
        )
        return
    given = {
        "--against-model": against_model,
        "--against-key-file": against_key_file,
        "--tolerance": tolerance,
    }
    if unused := [flag for flag, value in given.items() if value is not None]:
        raise SetupError(
            f"{unused[0]} needs --against: --self compares this cluster with itself, bit for bit"
        )
    _verify_self(connection, texts, max_tokens, as_json)


def _verify_against(
    connection: Connection,
    url: str,
    model: str | None,
    key_file: Path | None,
    texts: Sequence[str],
    max_tokens: int,
    tolerance: float,
    as_json: bool,
) -> None:
    import asyncio

    from crossfeed.cluster.bench.openai_client import OpenAiClient
    from crossfeed.cluster.bench.verify import Verifier

    server = OpenAiClient(url, read_key(key_file))
    results: list[Comparison] = []

    async def compare_all() -> None:
        async with connection.async_client(retries=2) as client, server:
            reference_model, reference_context = await server.model(model)
            verifier = Verifier(client, server, reference_model, tolerance)
            for title, prompt in await _tokenize(client, texts, max_tokens, reference_context):
                results.append(await verifier.compare(title, prompt, max_tokens))
                if not as_json:
                    _print_row(results[-1], is_first=len(results) == 1)

    asyncio.run(compare_all())
    tokens, failed = _total(results, tolerance, as_json)
    if not tokens:
        raise SetupError(f"{url} answered with no tokens, so nothing was compared")
    if failed:
        raise SetupError(f"the servers disagree on {failed} of {len(results)} prompts")
    if not as_json:
        print(f"\nThe servers agree on {tokens} tokens, within {tolerance:g}.")


def _verify_self(connection: Connection, texts: Sequence[str], max_tokens: int, as_json: bool) -> None:
    import asyncio

    from crossfeed.cluster.bench.determinism import DeterminismCheck

    async def check() -> list["Comparison"]:
        async with connection.async_client(retries=2) as client:
            return await DeterminismCheck(client, max_tokens).run(await _tokenize(client, texts, max_tokens))

    results = asyncio.run(check())
    for index, result in enumerate(() if as_json else results):
        _print_row(result, is_first=not index)
    tokens, failed = _total(results, 0, as_json)
    if failed:
        raise SetupError(
            f"the output depends on the load for {failed} of {len(results)} prompts. "
            "Only a deployment with deterministic: true rules that out"
        )
    if not tokens:
        raise SetupError("the cluster answered with no tokens, so nothing was compared")
    if not as_json:
        print(f"\nAll {tokens} tokens and their log-probabilities are the same alone and under load.")


async def _tokenize(
    client: "crossfeed.AsyncClient", texts: Sequence[str], max_tokens: int, other_context: int | None = None
) -> list[tuple[str, list[int]]]:
    """Each prompt's title, and as many of its tokens as leave room for the output."""
    our_context = (await client.models())[0].max_context
    context = min(our_context, other_context or our_context)
    if context <= max_tokens:
        raise SetupError(f"--max-tokens leaves no room for a prompt in a context of {context}")
    return [
        (text[:_TITLE_CHARACTERS], (await client.tokenize(text))[: context - max_tokens]) for text in texts
    ]


def _total(results: Sequence["Comparison"], tolerance: float, as_json: bool) -> tuple[int, int]:
    """Counts the tokens compared and the prompts that differ, and prints the JSON document if it is wanted."""
    tokens, failed = sum(each.tokens for each in results), sum(bool(each.mismatch) for each in results)
    if as_json:
        document = {
            "version": _VERSION,
            "agree": bool(tokens and not failed),
            "tolerance": tolerance,
            "prompts": results,
        }
        print(json.dumps(document, indent=2, default=dataclasses.asdict))
    return tokens, failed


def _read_prompts(file: Path) -> list[str]:
    if not (lines := [line for line in read_text(file, "replace").splitlines() if line.strip()]):
        raise SetupError(f"{file} holds no prompt")
    if damaged := sum("\ufffd" in line for line in lines):  # both servers still get the same tokens
        print(f"warning: {file}: {damaged} prompt(s) have bytes that are not UTF-8", file=sys.stderr)
    return lines


def _print_row(result: "Comparison", is_first: bool) -> None:
    if is_first:
        print(_ROW.format("prompt", "compared", "ties", "difference", ""))
    cells = result.prompt_tokens, result.tokens, result.ties, f"{result.largest_difference:.2g}"
    print(_ROW.format(*cells, repr(result.prompt)), flush=True)
    if result.mismatch:
        print(f"  differs: {result.mismatch}", flush=True)
