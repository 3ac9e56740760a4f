"""The `router` section."""

from typing import Annotated, Literal

from crossfeed.cluster.deployment.section import ANY_CASE, Section


class Router(Section):
    remote_prefill: Annotated[Literal["auto", "always", "never"], ANY_CASE] = "auto"
