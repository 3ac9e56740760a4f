"""`crossfeed scale`, `drain`, `switch` and `apply`. Each prints the controller's plan, and follows it."""

import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

import crossfeed
from crossfeed.cluster.cli import options
from crossfeed.cluster.cli.connection import Connection, connected

_PROGRESS_SECONDS = 0.5

Group = Annotated[str, Argument(help="A group's name, as `status` shows it.")]
DryRun = Annotated[bool, Option("--dry-run", help="Print the plan, and change nothing.")]
Wait = Annotated[bool, Option(help="Follow the change until it is done.")]
Timeout = Annotated[float | None, options.duration("Stop waiting after this long. The change goes on.")]


@connected
def scale(
    connection: Connection,
    prefill: Annotated[int | None, Option(min=0, metavar="GROUPS", show_default="as it is")] = None,
    decode: Annotated[int | None, Option(min=0, metavar="GROUPS", show_default="as it is")] = None,
    model: options.DeploymentName = "",
    dry_run: DryRun = False,
    wait: Wait = True,
    timeout: Timeout = None,
) -> None:
    """Set the number of groups in each role."""
    if prefill is None and decode is None:
        raise BadParameter("give --prefill, --decode or both")
    _change(
        connection, model, lambda c: c.scale(prefill=prefill, decode=decode, dry_run=dry_run), wait, timeout
    )


@connected
def drain(
    connection: Connection,
    group: Group,
    shrink: Annotated[bool, Option("--shrink", help="Start no group in its place.")] = False,
    model: options.DeploymentName = "",
    dry_run: DryRun = False,
    wait: Wait = True,
    timeout: Timeout = None,
) -> None:
    """Migrate a group's requests, and replace the group."""
    _change(connection, model, lambda c: c.drain(group, shrink=shrink, dry_run=dry_run), wait, timeout)


@connected
def switch(
    connection: Connection,
    group: Group,
    role: Annotated[str, Argument(help="prefill or decode.")],
    model: options.DeploymentName = "",
    dry_run: DryRun = False,
    wait: Wait = True,
    timeout: Timeout = None,
) -> None:
    """Give a group the other role, without reloading its weights."""
    _change(connection, model, lambda c: c.switch(group, role, dry_run=dry_run), wait, timeout)


@connected
def apply(
    connection: Connection,
    file: Annotated[Path, Option("-f", "--file", help="A deployment file.")],
    in_place: Annotated[
        bool, Option("--in-place", help="Load new weights into the running groups. Nothing else may change.")
    ] = False,
    model: options.DeploymentName = "",
    dry_run: DryRun = False,
    wait: Wait = True,
    timeout: Timeout = None,
) -> None:
    """Start a rolling update to another deployment."""
    _change(connection, model, lambda c: c.apply(file, in_place=in_place, dry_run=dry_run), wait, timeout)


def _change(
    connection: Connection,
    model: str,
    send: Callable[["crossfeed.Client"], crossfeed.Plan],
    wait: bool,
    timeout: float | None,
) -> None:
    with connection.client(model) as client:
        # A router with one deployment would change that, whatever the name.
        if model and not (status := client.status()).deployments and model not in status.served_names:
            raise crossfeed.NotFoundError(f"this router does not serve {model!r}")
        plan = send(client)
        for number, step in enumerate(plan.steps, 1):
            print(f"{number}. {step}", flush=True)
        if not plan.steps:
            print("Nothing to do.")
        elif not plan.change:
            print("This was a dry run: nothing has changed.")
        elif not wait:
            print(f"Change {plan.change} is under way. `crossfeed status` shows how far it is.")
        else:
            _follow(client, plan, timeout)


def _follow(client: "crossfeed.Client", plan: crossfeed.Plan, timeout: float | None) -> None:
    from crossfeed._session import has_settled, unfinished

    start, shown = time.monotonic(), ""
    try:
        while timeout is None or time.monotonic() - start < timeout:
            activity = "no router answers"
            with suppress(crossfeed.UnavailableError, crossfeed.DeadlineExceededError):
                status = client.status()
                if has_settled(status, plan):
                    break
                activity = unfinished(status)
            if activity != shown:
                print(f"{time.monotonic() - start:6.1f} s  {(shown := activity)}", file=sys.stderr)
            time.sleep(_PROGRESS_SECONDS)
        else:
            raise crossfeed.DeadlineExceededError(
                f"not done after {timeout:g} s, and still going on: {shown}"
            )
    except KeyboardInterrupt:
        print("The change goes on. `crossfeed status` shows how far it is.", file=sys.stderr)
        raise
    groups = status.controller
    print(
        f"Done in {time.monotonic() - start:.1f} s, "
        f"with {groups.prefill_groups} prefill and {groups.decode_groups} decode group(s)."
    )
