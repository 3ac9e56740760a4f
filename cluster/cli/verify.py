"""`crossfeed verify`."""

import dataclasses
import json
import sys
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import crossfeed
from crossfeed.cluster.cli import options
from crossfeed.cluster.cli.connection import Connection, connected, read_key
from crossfeed.core.errors import SetupError
from crossfeed.core.files import read_text

if TYPE_CHECKING:
    from crossfeed.cluster.bench.openai_client import OpenAiClient
    from crossfeed.cluster.bench.verify import Comparison

_VERSION = 1
_TITLE_CHARACTERS = 30
_ROW = "{:>8} {:>9} {:>5} {:>11}  {}"


@connected
def verify(
    connection: Connection,
    against: Annotated[
        str, Option(metavar="URL", help="An OpenAI-compatible server with the same checkpoint.")
    ],
    against_model: Annotated[
        str | None, Option(help="Its name there.", show_default="the first listed")
    ] = None,
    against_key_file: Annotated[Path | None, Option(metavar="FILE", help="Holds that server's key.")] = None,
    prompts: Annotated[
        Path | None, Option(metavar="FILE", help="One a line.", show_default="built in")
    ] = None,
    max_tokens: Annotated[int, Option(min=1, help="Output tokens for each prompt.")] = 32,
    tolerance: Annotated[float, Option(min=0, help="How far two log-probabilities may differ.")] = 0.25,
    as_json: options.AsJson = False,
) -> None:
    """Check that this cluster gives the tokens and log-probabilities that another server gives."""
    import asyncio

    from crossfeed.cluster.bench.openai_client import OpenAiClient
    from crossfeed.cluster.bench.verify import PROMPTS

    texts = PROMPTS if prompts is None else _read_prompts(prompts)
    server = OpenAiClient(against, read_key(against_key_file))
    results: list[Comparison] = []

    async def compare_all() -> None:
        async with connection.async_client(retries=2) as client, server:
            async for result in _compare(client, server, against_model, texts, max_tokens, tolerance):
                if not as_json:
                    _print_row(result, is_first=not results)
                results.append(result)

    asyncio.run(compare_all())
    tokens, failed = sum(each.tokens for each in results), sum(bool(each.mismatch) for each in results)
    if as_json:
        document = {
            "version": _VERSION,
            "agree": bool(tokens and not failed),
            "tolerance": tolerance,
            "prompts": results,
        }
        print(json.dumps(document, indent=2, default=dataclasses.asdict))
    if not tokens:
        raise SetupError(f"{against} answered with no tokens, so nothing was compared")
    if failed:
        raise SetupError(f"the servers disagree on {failed} of {len(results)} prompts")
    if not as_json:
        print(f"\nThe servers agree on {tokens} tokens, within {tolerance:g}.")


async def _compare(
    client: "crossfeed.AsyncClient",
    server: "OpenAiClient",
    reference_model: str | None,
    texts: Sequence[str],
    max_tokens: int,
    tolerance: float,
) -> AsyncIterator["Comparison"]:
    from crossfeed.cluster.bench.verify import Verifier

    our_context = (await client.models())[0].max_context
    reference_model, reference_context = await server.model(reference_model)
    max_prompt = min(our_context, reference_context or our_context) - max_tokens
    if max_prompt < 1:
        raise SetupError(
            f"--max-tokens leaves no room for a prompt in a context of {max_prompt + max_tokens}"
        )
    verifier = Verifier(client, server, reference_model, tolerance)
    for text in texts:
        yield await verifier.compare(
            text[:_TITLE_CHARACTERS], (await client.tokenize(text))[:max_prompt], max_tokens
        )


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
