"""The state of one browser tab: its photo, its running job, and its perceived steering fields."""

import dataclasses
import threading
from pathlib import Path
from typing import NamedTuple

from awr_jax.priors.description import Description
from awr_jax.weather_types import CLEAR, parse_weather_types


class Fields(NamedTuple):
    """The values of the steering controls."""

    weather: list[str]
    tags: str
    instruction: str
    local_instructions: str  # One on each line.

    @classmethod
    def from_description(cls, description: Description) -> "Fields":
        return cls(
            list(parse_weather_types(description.weather)) if description.weather else [],
            ", ".join(description.tags),
            description.instruction,
            "\n".join(" ".join(text.split()) for text in description.local_instructions),
        )

    def to_description(self) -> Description:
        # "clear" names nothing to remove, so it adds nothing to another weather type.
        weather = [name for name in self.weather if name != CLEAR] or self.weather
        return Description.typed(
            ",".join(weather), self.tags, self.instruction, self.local_instructions.splitlines()
        )


EMPTY_FIELDS = Fields([], "", "", "")


@dataclasses.dataclass
class Session:
    photo: Path | None = None
    perceived: Fields = EMPTY_FIELDS  # What the models filled in. The user's fields are empty here.
    cancelled: threading.Event | None = None  # Setting it cancels the latest job.

    def start_job(self) -> threading.Event:
        """Cancels the previous job, and returns the event that cancels the new one."""
        if self.cancelled:
            self.cancelled.set()
        self.cancelled = cancelled = threading.Event()
        return cancelled

    def remove_perceived(self, fields: Fields) -> Fields:
        """Empties each of `fields` that the models filled in and the user has not edited."""
        perceived, self.perceived = self.perceived, EMPTY_FIELDS
        return Fields._make(
            empty if value == filled else value
            for value, filled, empty in zip(fields, perceived, EMPTY_FIELDS, strict=True)
        )

    def fill_perceived(self, fields: Fields, description: Description) -> Fields:
        """Fills each of `fields` that the user has not set from `description`."""
        typed = self.remove_perceived(fields)
        self.perceived = Fields._make(
            empty if value else filled
            for value, filled, empty in zip(
                typed, Fields.from_description(description), EMPTY_FIELDS, strict=True
            )
        )
        return Fields._make(
            value or filled for value, filled in zip(typed, self.perceived, strict=True)
        )
