"""Where the commands' progress goes."""

import logging


def log_progress() -> None:
    """On stderr, which leaves stdout to a command's result."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    logger = logging.getLogger("crossfeed")
    logger.handlers = [handler]
    logger.setLevel(logging.INFO)
    logger.propagate = False
