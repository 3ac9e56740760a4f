"""The dispatcher under the name that the router's process still uses."""

from crossfeed.cluster.router.dispatcher import Dispatcher as Fleet

__all__ = ["Fleet"]
