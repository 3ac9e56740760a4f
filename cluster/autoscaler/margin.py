"""Corrects the `slo` policy's arithmetic by the latencies that clients really see."""

from crossfeed.cluster.autoscaler.members import Need
from crossfeed.cluster.autoscaler.slo import ALLOWED_MISSES

_LEAST, _MOST = 0.75, 1.5
_LARGEST_ERROR = 0.25  # so that one bad spell is not paid for all day
_LATE_WEIGHT = 0.3
_TESTED_ABOVE = 0.75  # of its groups: a role with less to do shows nothing about its limit


class Margin:
    """A factor on one role's need. Over a window it moves by the share of misses above or below the aim."""

    def __init__(self) -> None:
        self._factor = 1.0

    def apply(self, need: Need, ready: float, misses: float | None, aim: float, windows: float) -> Need:
        """`ready` is in the need's unit, and `misses` is None where too few requests have ended to tell."""
        asked = max(need.groups * self._factor, need.floor)
        if misses is None or need.warnings:
            self._factor += (1 - self._factor) * min(windows, 1) * aim
        elif misses > aim:
            error = min(misses - aim, _LARGEST_ERROR) * windows
            if asked <= ready:
                self._factor = max(self._factor, asked / need.groups) + error
            else:  # it knew, but too late
                self._factor += _LATE_WEIGHT * error
        elif self._factor > 1 or asked > _TESTED_ABOVE * ready:
            self._factor -= (aim - misses) * windows
        self._factor = min(max(self._factor, _LEAST), _MOST)

        if self._factor == _MOST and misses and misses > ALLOWED_MISSES and asked <= ready:
            warning = (
                f"{misses:.0%} of requests miss their target, with more groups than the load should need"
            )
            need = need._replace(warnings=(*need.warnings, warning))
        groups = max(need.groups * self._factor, need.floor)
        if abs(change := groups / need.groups - 1) >= 0.01:
            need = need._replace(reason=f"{need.reason}, and {change:+.0%} by the latencies seen")
        return need._replace(groups=groups)
