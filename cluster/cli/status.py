"""`crossfeed status`."""

import dataclasses
import json

import crossfeed
from crossfeed._types import DEFAULT_ADDRESS
from crossfeed.cluster.cli import options

_RANK_COLUMNS = ("host", "pid", "device", "running", "waiting", "pages_held", "pages_cached", "pages_free")
_STATE_COLOURS = {"ready": "green", "failed": "red"}


def status(
    as_json: options.AsJson = False,
    address: options.Address = DEFAULT_ADDRESS,
) -> None:
    """Show the cluster's groups and ranks."""
    with crossfeed.Client(address) as client:
        cluster = client.status()
    if as_json:
        print(json.dumps(dataclasses.asdict(cluster), indent=2))
    else:
        _print_tables(cluster)


def _print_tables(cluster: crossfeed.Status) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    console = Console(markup=False, emoji=False, highlight=False)
    state = f"ready, with a context of {cluster.max_context} tokens" if cluster.ready else "not ready"
    console.print(f"{', '.join(cluster.served_names) or 'the cluster'}: {state}", soft_wrap=True)
    for group in cluster.groups:
        heading = Text.assemble(
            (f"\n{group.name}", "bold"),
            f" ({group.role}): ",
            (group.state, _STATE_COLOURS.get(group.state, "yellow")),
            group.detail and f": {group.detail}",
        )
        console.print(heading, soft_wrap=True)
        if group.ranks:
            columns = (
                Column(name.replace("_", "\n"), justify="right", overflow="fold")
                for name in ("rank", *_RANK_COLUMNS)
            )
            table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, collapse_padding=True)
            for index, rank in enumerate(group.ranks):
                table.add_row(str(index), *(str(getattr(rank, name)) for name in _RANK_COLUMNS))
            console.print(table)
