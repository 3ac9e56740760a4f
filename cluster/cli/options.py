"""Options that several commands share."""

from typing import Annotated

from typer import Option

Address = Annotated[str, Option(metavar="HOST:PORT", help="The cluster's gRPC address.")]
Stats = Annotated[bool, Option("--stats", help="Report on stderr where the request ran, and how fast.")]

MaxTokens = Annotated[
    int | None, Option(help="The answer's greatest length.", show_default="to the context's end")
]
Temperature = Annotated[float | None, Option(help="0 is greedy.", show_default="1")]
TopK = Annotated[int | None, Option(help="Sample from this many of the likeliest tokens.")]
TopP = Annotated[float | None, Option(help="Sample from the likeliest tokens that add up to this.")]
MinP = Annotated[
    float | None, Option(help="Skip tokens below this share of the likeliest one's probability.")
]
RepetitionPenalty = Annotated[float | None, Option(help="Above 1 discourages tokens seen before.")]
Seed = Annotated[int | None, Option(help="Makes sampling repeatable.")]
Stop = Annotated[list[str] | None, Option(help="End the answer before this text. Repeatable.")]
