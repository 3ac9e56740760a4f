"""`crossfeed batch`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Exit, Option

from crossfeed.cluster.cli.connection import Connection, connected
from crossfeed.cluster.cli.progress import progress_bar


@connected
def batch(
    connection: Connection,
    requests: Annotated[Path, Argument(metavar="IN.jsonl", help="Requests in OpenAI's batch format.")],
    output: Annotated[
        Path,
        Option("-o", "--output", metavar="OUT.jsonl", help="The results. If it exists, the batch resumes."),
    ],
    url: Annotated[str, Option(help="A router's HTTP address.")] = "http://127.0.0.1:8000",
    concurrency: Annotated[int, Option(min=1, help="Maximum concurrent requests.")] = 256,
) -> None:
    """Run a file of requests. Run it again to resume, and to retry the lines that failed."""
    from crossfeed.cluster.batch.input_file import read_batch
    from crossfeed.cluster.batch.output_file import open_output
    from crossfeed.cluster.batch.runner import BatchRunner
    from crossfeed.cluster.bench.openai_client import OpenAiClient
    from crossfeed.cluster.signals import run_until_interrupted

    if connection.address:
        raise BadParameter("a batch goes over HTTP: give --url instead of --address")
    client = OpenAiClient(
        url, connection.api_key(), connection.https_context(url), connection.tls_server_name
    )
    lines = read_batch(requests)
    with open_output(output, lines) as results:
        earlier = len(lines) - len(results.pending)
        if results.pending:
            with progress_bar(len(lines), earlier) as advance:
                runner = BatchRunner(client, results, lambda: advance(results.failed))
                run_until_interrupted(runner.run(concurrency))
    resumed = f" ({earlier:,} in earlier runs)" if earlier else ""
    print(f"{len(lines) - results.failed:,} succeeded{resumed}, {results.failed:,} failed", file=sys.stderr)
    if results.failed:
        raise Exit(1)
