"""What every section of a deployment shares."""

from pydantic import BaseModel, BeforeValidator, ConfigDict

ANY_CASE = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", str_strip_whitespace=True)


class SectionConflict(ValueError):
    """A section is valid alone, but its `key` does not fit the deployment."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key
