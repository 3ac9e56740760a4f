"""Options that several commands share, and the writing of their output files."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from crossfeed.core.errors import SetupError

_LAYOUT = "GROUPSxRANKS"

Model = Annotated[str | None, Argument(help="A Hugging Face name, or a folder.")]
File = Annotated[Path | None, Option("-f", "--file", help="A deployment file.")]
FileOrValues = Annotated[Path | None, Option("-f", "--file", help="A deployment file, or Helm values.")]
Assignments = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Set a deployment key. Repeatable.")
]
Prefill = Annotated[
    str | None,
    Option(metavar=_LAYOUT, help="Groups for disaggregated prefill. 0 colocates it.", show_default="1x1"),
]
Decode = Annotated[
    str | None,
    Option(metavar=_LAYOUT, help="Decode groups. A group's ranks are expert parallel.", show_default="1x1"),
]
DoctorReport = Annotated[
    Path | None, Option(metavar="FILE", help="Take link speeds from `crossfeed doctor --report`.")
]
Acceptance = Annotated[
    float | None, Option(min=0, max=1, help="The share of draft tokens that your traffic accepts.")
]

AsJson = Annotated[bool, Option("--json", help="Print JSON instead of tables.")]
Stats = Annotated[bool, Option("--stats", help="Report on stderr where the request ran, and how fast.")]

MaxTokens = Annotated[int | None, Option(help="Maximum output tokens.", show_default="to the context's end")]
Temperature = Annotated[float | None, Option(help="0 is greedy.", show_default="the checkpoint's")]
TopK = Annotated[int | None, Option(help="Sample from this many of the likeliest tokens.")]
TopP = Annotated[float | None, Option(help="Sample from the likeliest tokens that add up to this.")]
MinP = Annotated[
    float | None, Option(help="Skip tokens below this fraction of the likeliest one's probability.")
]
RepetitionPenalty = Annotated[float | None, Option(help="Above 1 discourages tokens seen before.")]
Seed = Annotated[int | None, Option(help="Makes sampling repeatable.")]
Stop = Annotated[list[str] | None, Option(help="End the output before this text. Repeatable.")]


def duration(meaning: str, default: str | bool = False) -> Any:
    """An option that is written like `2s` or `50ms`, and arrives in seconds."""
    return Option(metavar="DURATION", parser=_seconds, help=meaning, show_default=default)


def _seconds(value: str | float) -> float:
    from crossfeed.cluster.deployment.fields import parse_duration

    try:
        return parse_duration(value) if isinstance(value, str) else value
    except ValueError as error:
        raise BadParameter(str(error)) from None


def check_output(path: Path | None) -> None:
    """Refuses a path before the long work whose result goes there."""
    if path and not path.parent.is_dir():
        raise SetupError(f"cannot write {path}: there is no folder {path.parent}")


def write_output(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise SetupError(f"cannot write {path}: {error.strerror}") from None


DeploymentName = Annotated[
    str,
    Option("--model", metavar="NAME", help="The deployment, by a served name, if the router has several."),
]
