"""`crossfeed generate` and `crossfeed chat`."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, cast

import typer

import crossfeed
from crossfeed.cluster.cli import options
from crossfeed.cluster.cli.connection import Connection, connected


@connected
def generate(
    connection: Connection,
    context: typer.Context,
    prompt: Annotated[str, typer.Argument(help="The text to continue.")],
    chat: Annotated[bool, typer.Option("--chat", help="Send it as a user's message instead.")] = False,
    max_tokens: options.MaxTokens = None,
    temperature: options.Temperature = None,
    top_k: options.TopK = None,
    top_p: options.TopP = None,
    min_p: options.MinP = None,
    repetition_penalty: options.RepetitionPenalty = None,
    seed: options.Seed = None,
    stop: options.Stop = None,
    stats: options.Stats = False,
) -> None:
    """Stream one completion."""
    with connection.client() as client:
        if chat:
            _show(client.stream_chat([{"role": "user", "content": prompt}], **_sampling(context)), stats)
        else:
            _show(client.stream(prompt, **_sampling(context)), stats)


@connected
def chat(
    connection: Connection,
    context: typer.Context,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    max_tokens: options.MaxTokens = None,
    temperature: options.Temperature = None,
    top_k: options.TopK = None,
    top_p: options.TopP = None,
    min_p: options.MinP = None,
    repetition_penalty: options.RepetitionPenalty = None,
    seed: options.Seed = None,
    stop: options.Stop = None,
    stats: options.Stats = False,
) -> None:
    """Hold a conversation: each line of input is a message. Ctrl-D ends it."""
    history: list[crossfeed.Message] = [] if system is None else [{"role": "system", "content": system}]
    with connection.client() as client:
        client.models()  # fails before the user has typed anything
        for line in filter(str.strip, _typed_lines() if sys.stdin.isatty() else sys.stdin):
            question: crossfeed.Message = {"role": "user", "content": line.rstrip("\r\n")}
            try:
                reply = _show(client.stream_chat([*history, question], **_sampling(context)), stats)
            except (crossfeed.CrossfeedError, KeyboardInterrupt) as error:
                if not sys.stdin.isatty():
                    raise
                # At a terminal, only this turn is lost.
                print(f"error: {str(error) or 'interrupted'}", file=sys.stderr)
            else:
                history += [question, {"role": "assistant", "content": reply}]


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401  (gives `input` line editing)
    with suppress(EOFError):
        while True:
            yield input("> ")
    print()


def _sampling(context: typer.Context) -> crossfeed.Sampling:
    """The command's options that are named like the client's."""
    names = crossfeed.Sampling.__optional_keys__ & context.params.keys()
    return cast(crossfeed.Sampling, {name: context.params[name] for name in names})


def _show(stream: "crossfeed.Stream", stats: bool) -> str:
    """Prints the output as it arrives, with its reasoning on stderr, and returns its text."""
    text, summary, is_reasoning = "", None, False
    try:
        with stream:
            for chunk in stream:
                if chunk.reasoning or is_reasoning:
                    is_reasoning = not (chunk.text or chunk.summary)
                    print(chunk.reasoning, end="" if is_reasoning else "\n\n", file=sys.stderr, flush=True)
                print(chunk.text, end="", flush=True)
                text, summary = text + chunk.text, chunk.summary
    finally:
        if text or summary:
            print(flush=True)
    if stats and summary:
        print(_report(summary), file=sys.stderr)
    return text


def _report(summary: crossfeed.Summary) -> str:
    from rich.filesize import decimal

    route, usage = summary.route, summary.usage
    where = route.prefill_replica
    if route.decode_replica not in ("", where):
        where += f" -> {route.decode_replica}"
    if route.failovers:
        where += f", after {route.failovers} failover(s)"
    moved = decimal(route.kv_transfer_bytes)
    if route.kv_transfer_bytes:
        moved += f" over NIXL in {route.kv_transfer_seconds * 1000:.1f} ms"
    rows = {
        "ran on": where,
        "KV transfer": moved,
        "tokens": f"{usage.prompt_tokens} in ({usage.cached_tokens} cached), {usage.completion_tokens} out, "
        f"ended by {summary.finish_reason}",
        "time to first token": f"{summary.first_token_seconds * 1000:.0f} ms "
        f"({route.queue_seconds * 1000:.0f} in the queue, {route.prefill_seconds * 1000:.0f} in prefill)",
    }
    if usage.completion_tokens > 1 and (seconds := summary.total_seconds - summary.first_token_seconds):
        rows["decode speed"] = f"{(usage.completion_tokens - 1) / seconds:.1f} tokens/s"
    return "".join(f"\n{name:<21}{value}" for name, value in rows.items())
