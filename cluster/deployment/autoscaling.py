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

from crossfeed.cluster.deployment.layout import GroupLayout
from crossfeed.cluster.deployment.section import ANY_CASE, Section, SectionConflict
from crossfeed.cluster.deployment.units import Duration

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
_Positive = Annotated[Duration, Field(gt=0)]


class Targets(Section):
    ttft_p95: _Positive | None = Field(default=None, description="Time to the first token.")
    itl_p95: _Positive | None = Field(default=None, description="A request's mean time between tokens.")


class Hold(Section):
    """What the `target` policy holds for each replica. The one that needs most groups decides."""

    queue_depth: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = Field(
        default=None, description="Waiting requests."
    )
    kv_use: Annotated[float, Field(gt=0, le=1)] | None = Field(
        default=None, description="Share of the KV cache held."
    )
    concurrency: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = Field(
        default=None, description="Running and waiting requests."
    )


class RoleScaling(Section):
    min: NonNegativeInt | None = Field(default=None, description="The fewest groups. 0 scales to zero.")
    max: NonNegativeInt | None = Field(default=None, description="The most groups.")
    hold: Hold = Hold()

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min is not None and self.max is not None and self.min > self.max:
            raise SectionConflict("min", f"{self.min} is above max ({self.max})")
        return self


class Grow(Section):
    after: Duration = Field(default=0.0, description="For how long a role must have been short.")
    step: PositiveInt = Field(default=4, description="The most groups that a role gains in `every`.")
    every: _Positive = 15.0


class Shrink(Section):
    cooldown: Duration | None = Field(
        default=None,
        description="For how long a role with traffic keeps its size after growing. Default: four starts.",
    )
    after: Duration = Field(default=300.0, description="For how long a role must have had a group to spare.")
    step: PositiveInt = Field(default=1, description="The most groups that a role loses in `every`.")
    every: _Positive = 15.0


class Period(Section):
    """Minimums for part of the day. One that passes midnight belongs to the day on which it starts."""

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


class Autoscaling(Section):
    policy: Annotated[Literal["fixed", "target", "slo"], ANY_CASE] = "fixed"
    dry_run: bool = Field(default=False, description="Advise, and change nothing.")
    targets: Targets = Targets()
    prefill: RoleScaling = RoleScaling()
    decode: RoleScaling = RoleScaling()
    max_gpus: PositiveInt | None = Field(
        default=None, description="The most ranks, starting and draining included."
    )
    switch_roles: bool = Field(
        default=True, description="Move a spare group to the other role, before starting one."
    )
    window: _Positive | None = Field(default=None, description="How much recent traffic a decision rests on.")
    start_time: _Positive | None = Field(
        default=None, description="How long a group takes to start. Default: as measured."
    )
    grow: Grow = Grow()
    shrink: Shrink = Shrink()
    schedule: tuple[Period, ...] = ()
    timezone: str = Field(default="UTC", description="Of the schedule, such as Europe/Berlin.")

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
    def _coherent(self) -> Self:
        if self.policy == "slo" and self.targets == Targets():
            raise SectionConflict("policy", "slo needs targets, such as {ttft_p95: 2s, itl_p95: 50ms}")
        if self.decode.max == 0:
            raise SectionConflict("decode.max", "must be at least 1, or nothing could be served")
        for name, role in (("prefill", self.prefill), ("decode", self.decode)):
            most = max((getattr(period, name) for period in self.schedule), default=0)
            if role.max is not None and most > role.max:
                raise SectionConflict("schedule", f"asks for {most} {name} groups, above max ({role.max})")
        return self

    @property
    def acts(self) -> bool:
        """Whether the policy, and not the operator, sets the number of groups."""
        return self.policy != "fixed" and not self.dry_run

    def bounds(self, role: str, initial_groups: int) -> range:
        """A deployment that starts with no prefill group stays so, unless its bounds say otherwise."""
        scaling: RoleScaling = getattr(self, role)
        scheduled = max((getattr(period, role) for period in self.schedule), default=0)
        unused = role == "prefill" and not initial_groups
        least = scaling.min if scaling.min is not None else int(not unused and scaling.max != 0)
        if scaling.max is not None:
            return range(least, scaling.max + 1)
        if unused and scaling.min is None:
            return range(scheduled + 1)
        return range(least, max(self.max_gpus or 8, least, initial_groups, scheduled) + 1)

    def scheduled_minimum(self, role: str, seconds_since_1970: float) -> int:
        if not self.schedule:
            return 0
        zone = UTC if self.timezone == "UTC" else ZoneInfo(self.timezone)
        moment = datetime.fromtimestamp(seconds_since_1970, zone)
        return max((getattr(period, role) for period in self.schedule if period.covers(moment)), default=0)

    def check_fits(self, layouts: dict[str, GroupLayout], always_splits: bool) -> None:
        """Raises SectionConflict if the policy cannot work with the rest of its deployment."""
        if self.policy == "fixed":
            return
        bounds = {role: self.bounds(role, layout.groups) for role, layout in layouts.items()}
        if always_splits and bounds["prefill"][-1] == 0:
            raise SectionConflict("autoscaling.prefill.max", "is 0, but router.remote_prefill is always")
        serving = {"prefill": int(always_splits), "decode": 1}
        for period in (None, *self.schedule):
            least = {role: max(bounds[role][0], serving[role], getattr(period, role, 0)) for role in layouts}
            needed = sum(least[role] * layouts[role].ranks for role in layouts)
            if self.max_gpus is not None and needed > self.max_gpus:
                raise SectionConflict(
                    "autoscaling.max_gpus", f"is {self.max_gpus}, but the minimums need {needed}"
                )
