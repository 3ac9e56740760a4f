"""The progress bar of commands that send many requests."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar(total: int, completed: int = 0) -> Iterator[Callable[[int], None]]:
    """Draws on stderr, if that is a terminal. Call the result after each request, with the failures so far."""
    from rich import progress
    from rich.console import Console

    columns = (
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        "{task.description}",
        progress.TimeRemainingColumn(),
    )
    console = Console(stderr=True)
    with progress.Progress(
        *columns, console=console, transient=True, refresh_per_second=2, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("", total=total, completed=completed)
        yield lambda failed: bar.update(task, advance=1, description=f"{failed} failed" if failed else "")
