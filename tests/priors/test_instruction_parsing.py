import pytest

from awr_jax.priors.instruction_parsing import parse_instruction
from awr_jax.priors.instructions import generate_instructions
from awr_jax.weather_types import WEATHER_TYPES


@pytest.mark.parametrize(
    ("instruction", "expected"),
    [
        ("remove the rain and the fog", "rain,haze"),
        ("Remove the rain, snow, and fog.", "rain,snow,haze"),
        ("make the snow and smog disappear", "snow,haze"),
        ("remove the fog but keep it dark", "haze"),
        ("Don't touch the snow; dehaze it.", "haze"),
        ("remove the rain, don’t brighten it", "rain"),
        ("brighten it without clearing the fog", "lowlight"),
        ("fix the darkness, not the smog", "lowlight"),
        ("no more light rain", "rain"),
        ("I don't like the mist", "haze"),
        ("The mist makes the picture. Erase the flakes.", "snow"),
        ("the fog is the point, so keep it", "rain,snow,lowlight"),
        ("remove the falling snow but keep the snow on the ground", "snow"),
        ("fix everything except the snow", "rain,haze,lowlight"),
        ("keep the fog and keep it dark", "rain,snow"),
        ("leave it alone", "clear"),
    ],
)
def test_an_instruction_selects_the_weather_to_remove(instruction, expected):
    assert ",".join(parse_instruction(instruction)) == expected


@pytest.mark.parametrize(
    "instruction", ["restore it", "make it look good", "a rainbow", "", "去雾"]
)
def test_an_instruction_without_weather_selects_nothing(instruction):
    assert parse_instruction(instruction) is None


def test_training_instructions_are_parsed_as_they_are_labeled():
    for text, removed in generate_instructions(1000).items():
        assert (parse_instruction(text) or WEATHER_TYPES) == removed, text
