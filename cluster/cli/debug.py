"""`crossfeed logs` and `crossfeed trace`."""

import re
import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from crossfeed.cluster.cli import options
from crossfeed.cluster.cli.admin import Group
from crossfeed.cluster.cli.connection import Connection, connected
from crossfeed.core.errors import SetupError

_CONTROL_CHARACTERS = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x08\x0a-\x1f\x7f-\x9f]")  # colours go whole

Rank = Annotated[int | None, Option(min=0, help="One rank of the group.", show_default="all")]


@connected
def logs(
    connection: Connection,
    group: Group,
    rank: Rank = None,
    follow: Annotated[bool, Option("--follow", "-f", help="Print new lines until the group ends.")] = False,
    model: options.DeploymentName = "",
) -> None:
    """Print what a group's ranks wrote to stdout and stderr, also after they have failed."""
    cursor: dict[str, int] = {}
    unreadable: set[int] = set()
    is_empty = True
    with connection.client(model) as client:
        while True:
            page = client.logs(group, rank=rank, cursor=cursor, wait=follow)
            for line in page.lines:
                # A line may quote a request, which must not drive the terminal.
                print(f"[rank {line.rank}] " * (rank is None) + _CONTROL_CHARACTERS.sub("", line.text))
            sys.stdout.flush()
            if lost := sorted({*page.unreadable_ranks} - unreadable):
                print(f"warning: cannot read the log of rank {', '.join(map(str, lost))}", file=sys.stderr)
            cursor, is_empty = page.cursor, is_empty and not page.lines
            unreadable.update(lost)
            if page.ended or not (follow or page.more):
                break
    if is_empty:
        print(f"{group} has logged nothing.", file=sys.stderr)


@connected
def trace(
    connection: Connection,
    group: Group,
    output: Annotated[
        Path, Option("-o", "--output", metavar="FILE", dir_okay=False, help="The JSON file to write.")
    ],
    steps: Annotated[int, Option(min=1, help="The steps to record.")] = 5,
    rank: Rank = None,
    timeout: Annotated[float, options.duration("How long to wait for those steps.", "1m")] = 60.0,
    model: options.DeploymentName = "",
) -> None:
    """Record the profiler's trace of a serving group's next steps, for Perfetto."""
    if not output.parent.is_dir():
        raise SetupError(f"cannot write {output}: {output.parent} is not a folder")
    with connection.client(model) as client:
        options.write_output(output, client.trace(group, steps=steps, rank=rank, wait_seconds=timeout))
    print(f"Wrote {steps} step(s) of {group} to {output}. Open it in Perfetto.")
