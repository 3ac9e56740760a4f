"""The `slo` policy's feedback: corrects a role's modelled need by the observed miss rate."""

import math

from crossfeed.cluster.autoscaler.members import RoleNeed
from crossfeed.cluster.autoscaler.slo import ALLOWED_MISSES
from crossfeed.core.protocol.roles import Role

# Decode's misses rise steadily with its load, so each window measures the model's error. Prefill misses almost
# nothing until its queue overflows, and then everything: neither a calm window nor one overload says much.
_GAINS = {Role.DECODE: 1.0, Role.PREFILL: 0.15}
_PERSISTENT_MISSES = 5.0  # windows in which every request missed, after which any role has the full gain
_MIN_FACTOR, _MAX_FACTOR = 0.75, 1.5
_MAX_ERROR = 0.25  # so that one bad window does not inflate the size all day
_BUDGET_WINDOWS = 30  # over which the error budget is kept
_WARNING_WINDOWS = 3  # over which the warning's miss rate is averaged
_HYSTERESIS = 0.8  # of the miss rate and the factor at which the warning begins, below which it ends
_LATE_WEIGHT = 0.3  # of misses while the role was already growing
_MIN_TESTED_LOAD = 0.75  # of its groups: a role with less load shows nothing about its limit


class CorrectionFactor:
    """A factor on one role's need that integrates the miss rate's error."""

    def __init__(self, role: Role) -> None:
        self._gain = _GAINS[role]
        self._factor = 1.0
        self._overspent = 0.0  # of the error budget, in requests
        self._requests = 0.0  # that the error budget covers
        self._mean_misses = 0.0
        self._warns = False

    @property
    def excess_misses(self) -> float:
        """The miss rate less its target, over the error budget's span. Negative if some of the budget is unused."""
        return self._overspent / self._requests if self._requests else 0.0

    def apply(
        self, need: RoleNeed, ready: float, misses: float | None, target: float, windows: float, requests: int
    ) -> RoleNeed:
        """Updates and applies the factor.

        `ready` is in the need's unit, `misses` is None with too few samples, and `requests` came in the last window.
        """
        asked = max(need.groups * self._factor, need.min_groups)
        decay = math.exp(-windows / _BUDGET_WINDOWS)
        self._overspent *= decay
        self._requests = self._requests * decay + windows * requests
        if misses is not None:
            self._overspent += (misses - target) * windows * requests
            self._mean_misses -= (misses - self._mean_misses) * math.expm1(-windows / _WARNING_WINDOWS)
        if misses is None or target >= 1:
            self._factor += (1 - self._factor) * min(windows, 1) * min(target, ALLOWED_MISSES)
        elif misses > target:
            gain = min(max(self._gain, self._overspent / requests / _PERSISTENT_MISSES), 1)
            error = gain * min(misses - target, _MAX_ERROR) * windows
            if asked <= ready:
                self._factor = max(self._factor, asked / need.groups) + error
            else:  # the model asked for more, but the groups came too late
                self._factor += _LATE_WEIGHT * error
        # The calm after an overload is no reason to relax until its misses are made up.
        elif self._overspent <= 0 and (self._factor > 1 or asked > _MIN_TESTED_LOAD * ready):
            gain = 1 if self._factor > 1 else self._gain
            self._factor -= gain * (target - misses) * windows
        self._factor = min(max(self._factor, _MIN_FACTOR), _MAX_FACTOR)

        groups = max(need.groups * self._factor, need.min_groups)
        if abs(change := groups / need.groups - 1) >= 0.01:
            need = need._replace(reason=f"{need.reason}, and {change:+.0%} by the latencies seen")
        warnings = self._warnings(max(ALLOWED_MISSES, target), has_groups=asked <= ready)
        return need._replace(groups=groups, warnings=need.warnings + warnings)

    def _warnings(self, allowed: float, has_groups: bool) -> tuple[str, ...]:
        """Warns once the factor can rise no further, and until the misses are clearly back within `allowed`."""
        if self._warns:
            self._warns = (
                self._mean_misses > _HYSTERESIS * allowed and self._factor > _HYSTERESIS * _MAX_FACTOR
            )
        else:
            self._warns = self._mean_misses > allowed and self._factor == _MAX_FACTOR and has_groups
        text = f"{self._mean_misses:.0%} of requests miss their target, with more groups than the load should need"
        return (text,) if self._warns else ()
