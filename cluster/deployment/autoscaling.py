"""The `autoscaling` section."""

import re
from datetime import UTC, datetime, time, timedelta
from typing import Annotated, Literal, Self
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveInt,
    WithJsonSchema,
    field_validator,
    model_validator,
)

from crossfeed.cluster.deployment.fields import ANY_CASE, Duration, PositiveDuration, Section, SectionConflict
from crossfeed.cluster.deployment.layout import GroupLayout

_DAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")


def _time_of_day(value: object) -> object:
    if not isinstance(value, str):
        return value
    if match := re.fullmatch(r"(\d\d?)(?::([0-5]\d)(?::00)?)? ?([ap]m)?", value.strip().lower()):
        hour, minute, half = int(match[1]), int(match[2] or 0), match[3]
        if half and 1 <= hour <= 12:
            return time(hour % 12 + 12 * (half == "pm"), minute)
        if match[2] and not half and (hour, minute) <= (24, 0):
            return time(hour % 24, minute)
    raise ValueError(f"should be a time of day, such as 08:30 or 6pm, not {value!r}")


def _day(value: str) -> str:
    for day in _DAYS:
        if len(str(value)) >= 3 and day.startswith(str(value).lower()):
            return day[:3]
    raise ValueError(f"should be a day of the week, such as mon, not {value!r}")


_TimeOfDay = Annotated[time, BeforeValidator(_time_of_day), WithJsonSchema({"type": "string"})]


class SloTargets(Section):
    ttft_p95: PositiveDuration | None = Field(default=None, description="Target p95 TTFT.")
    itl_p95: PositiveDuration | None = Field(default=None, description="Target p95 of a request's mean ITL.")


class Setpoints(Section):
    """The `target` policy's setpoints for each replica. The metric that needs the most groups decides."""

    queue_depth: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = Field(
        default=None, description="Waiting requests."
    )
    kv_use: Annotated[float, Field(gt=0, le=1)] | None = Field(
        default=None, description="KV cache utilization."
    )
    concurrency: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = Field(
        default=None, description="Running and waiting requests."
    )


class RoleScaling(Section):
    min: NonNegativeInt | None = Field(default=None, description="Minimum groups. 0 scales to zero.")
    max: NonNegativeInt | None = Field(default=None, description="Maximum groups.")
    hold: Setpoints = Setpoints()

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min is not None and self.max is not None and self.min > self.max:
            raise SectionConflict("min", f"{self.min} is above max ({self.max})")
        return self


class GrowSection(Section):
    after: Duration = Field(default=0.0, description="Stabilization window for scaling up.")
    step: PositiveInt = Field(default=4, description="Maximum groups that a role gains in `every`.")
    every: PositiveDuration = 15.0


class ShrinkSection(Section):
    cooldown: Duration | None = Field(
        default=None,
        description="How long a busy role keeps the groups it needed after scaling up. Default: 4 x the start time.",
    )
    after: Duration = Field(default=300.0, description="Stabilization window for scaling down.")
    step: PositiveInt = Field(default=1, description="Maximum groups that a role loses in `every`.")
    every: PositiveDuration = 15.0


class SchedulePeriod(Section):
    """Minimum groups for part of the day. A period that passes midnight belongs to the day on which it starts."""

    start: _TimeOfDay
    end: _TimeOfDay
    days: tuple[Annotated[str, BeforeValidator(_day)], ...] = Field(
        default=(), description="Empty for every day."
    )
    prefill: NonNegativeInt = 0
    decode: NonNegativeInt = 0

    def covers(self, moment: datetime) -> bool:
        clock = moment.time()
        if self.start < self.end and not self.start <= clock < self.end:
            return False
        if self.end <= clock < self.start:
            return False
        started = moment - timedelta(days=clock < self.start)
        return not self.days or _DAYS[started.weekday()][:3] in self.days


class AutoscalingSection(Section):
    policy: Annotated[Literal["fixed", "target", "slo"], ANY_CASE] = "fixed"
    dry_run: bool = Field(default=False, description="Report decisions, and change nothing.")
    targets: SloTargets = SloTargets()
    prefill: RoleScaling = RoleScaling()
    decode: RoleScaling = RoleScaling()
    max_gpus: PositiveInt | None = Field(
        default=None, description="Maximum ranks, starting and draining included."
    )
    switch_roles: bool = Field(
        default=True, description="Move a spare group to the other role, before starting one."
    )
    window: PositiveDuration | None = Field(default=None, description="The traffic window of a decision.")
    start_time: PositiveDuration | None = Field(
        default=None, description="How long a group takes to start. Default: as measured."
    )
    grow: GrowSection = GrowSection()
    shrink: ShrinkSection = ShrinkSection()
    schedule: tuple[SchedulePeriod, ...] = ()
    timezone: str = Field(default="UTC", description="The schedule's time zone, such as Europe/Berlin.")

    @field_validator("timezone")
    @classmethod
    def _known_zone(cls, name: str) -> str:
        if name.upper() == "UTC":
            return "UTC"
        try:
            return ZoneInfo(name).key
        except (ZoneInfoNotFoundError, ValueError, OSError):
            if known := [zone for zone in available_timezones() if zone.lower() == name.lower()]:
                return known[0]
            raise ValueError(
                f"this machine knows no time zone {name!r}; write one like Europe/Berlin"
            ) from None

    @model_validator(mode="after")
    def _check_policy(self) -> Self:
        if self.policy == "slo" and self.targets == SloTargets():
            raise SectionConflict("policy", "slo needs targets, such as {ttft_p95: 2s, itl_p95: 50ms}")
        if self.decode.max == 0:
            raise SectionConflict("decode.max", "must be at least 1, or nothing could be served")
        for name, role in (("prefill", self.prefill), ("decode", self.decode)):
            peak = max((getattr(period, name) for period in self.schedule), default=0)
            if role.max is not None and peak > role.max:
                raise SectionConflict("schedule", f"asks for {peak} {name} groups, above max ({role.max})")
        return self

    @property
    def acts(self) -> bool:
        """Whether the policy, and not the operator, sets the number of groups."""
        return self.policy != "fixed" and not self.dry_run

    def bounds(self, role: str, initial_groups: int) -> range:
        """A role's allowed group counts. A colocated deployment stays so, unless its prefill bounds are set."""
        scaling: RoleScaling = getattr(self, role)
        scheduled = max((getattr(period, role) for period in self.schedule), default=0)
        unused = role == "prefill" and not initial_groups
        minimum = scaling.min if scaling.min is not None else int(not unused and scaling.max != 0)
        if scaling.max is not None:
            return range(minimum, scaling.max + 1)
        if unused and scaling.min is None:
            return range(scheduled + 1)
        return range(minimum, max(self.max_gpus or 8, minimum, initial_groups, scheduled) + 1)

    def scheduled_minimum(self, role: str, seconds_since_1970: float) -> int:
        if not self.schedule:
            return 0
        zone = UTC if self.timezone == "UTC" else ZoneInfo(self.timezone)
        moment = datetime.fromtimestamp(seconds_since_1970, zone)
        return max((getattr(period, role) for period in self.schedule if period.covers(moment)), default=0)

    def check_fits(self, layouts: dict[str, GroupLayout], always_disaggregates: bool) -> None:
        """Raises SectionConflict if the policy cannot work with the rest of its deployment."""
        if self.policy == "fixed":
            return
        bounds = {role: self.bounds(role, layout.groups) for role, layout in layouts.items()}
        if always_disaggregates and bounds["prefill"][-1] == 0:
            raise SectionConflict("autoscaling.prefill.max", "is 0, but router.remote_prefill is always")
        serving = {"prefill": int(always_disaggregates), "decode": 1}
        for period in (None, *self.schedule):
            minimum = {
                role: max(bounds[role][0], serving[role], getattr(period, role, 0)) for role in layouts
            }
            needed = sum(minimum[role] * layouts[role].ranks for role in layouts)
            if self.max_gpus is not None and needed > self.max_gpus:
                raise SectionConflict(
                    "autoscaling.max_gpus", f"is {self.max_gpus}, but the minimums need {needed}"
                )
