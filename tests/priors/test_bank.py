import numpy as np
import pytest

from awr_jax.priors.bank import EMBEDDINGS_FILE, list_bank_choices, load_bank
from awr_jax.priors.description import format_weather_text
from awr_jax.priors.instructions import EMBEDDINGS_FILE as INSTRUCTIONS_FILE
from awr_jax.priors.instructions import generate_instructions
from awr_jax.priors.parts import create_soft_prior
from awr_jax.priors.prior import DEFAULT_TEXT_ENCODER, DEFAULT_WIDTH
from awr_jax.priors.selection import sample_selection
from awr_jax.weather_types import MIXTURES


def test_the_embeddings_are_of_exactly_the_texts():
    bank = load_bank()
    texts = {text for choices in list_bank_choices().values() for pool in choices for text in pool}
    assert set(bank.embeddings) == texts, "run python -m awr_jax.priors_export.build_bank"
    assert (bank.text_encoder, bank.width) == (DEFAULT_TEXT_ENCODER, DEFAULT_WIDTH)
    assert EMBEDDINGS_FILE.stat().st_size < 1e6


def test_every_weather_trains_on_the_text_that_steers_it():
    assert (
        format_weather_text(("rain", "haze", "lowlight")) == "rainy and hazy weather in low light"
    )
    for weather_types, choices in list_bank_choices().items():
        assert choices.weather[0] == format_weather_text(weather_types)


@pytest.mark.parametrize("weather_types", [("clear",), ("haze",), ("rain", "snow", "lowlight")])
def test_draws_are_seeded_and_come_from_the_named_weather(weather_types):
    bank, rng = load_bank(), np.random.default_rng(0)
    priors = [bank.draw(rng, weather_types) for _ in range(200)]
    np.testing.assert_equal(bank.draw(np.random.default_rng(0), weather_types), priors[0])
    assert {prior.local_mask.sum() for prior in priors} == set(range(1, 9))
    expected = {
        bank.embeddings[text].tobytes() for text in list_bank_choices()[weather_types].weather
    }
    assert {prior.weather.tobytes() for prior in priors} == expected
    for prior in priors:
        np.testing.assert_allclose(np.linalg.norm(prior.local, axis=1), prior.local_mask, atol=1e-6)


def test_every_mixture_has_a_default_prior_without_tags():
    priors = load_bank().ready_made()
    assert set(priors) == set(map(",".join, MIXTURES))
    assert all(prior.global_mask[:2].tolist() == [True, False] for prior in priors.values())


def test_stored_instructions_match_the_phrases():
    with np.load(INSTRUCTIONS_FILE) as stored:
        actual = dict(zip(stored["texts"].tolist(), stored["labels"].tolist(), strict=True))
    expected = {text: ",".join(label) for text, label in generate_instructions(len(actual)).items()}
    assert actual == expected, "run python -m awr_jax.priors_export.build_bank"


def test_soft_prior_interpolates_the_mixtures():
    priors = load_bank().ready_made()
    prior = create_soft_prior(priors, {"rain": 1.0, "haze": 0.25})
    expected = 0.75 * priors["rain"].weather + 0.25 * priors["rain,haze"].weather
    np.testing.assert_allclose(prior.weather, expected, atol=1e-7)
    assert prior.global_mask.tolist() == [True, False, False]


def test_selection_removes_what_its_prior_names():
    rng, embeddings = np.random.default_rng(0), load_bank().embeddings
    mixtures = {
        embeddings[text].tobytes(): mixture
        for mixture, choices in list_bank_choices().items()
        for text in choices.weather
    }
    checked = set()
    for _ in range(500):
        prior, removal = sample_selection(rng, ("rain", "haze"), dropout=0)
        mixture = mixtures.get(prior.weather.tobytes())
        if mixture and not prior.global_mask[2]:
            assert removal == {name: float(name in mixture) for name in removal}
            checked.add(mixture)
    assert checked >= {("rain",), ("haze",), ("rain", "haze"), ("clear",)}
    prior, removal = sample_selection(rng, ("rain", "haze"), dropout=1)
    assert not prior.global_mask[0] and set(removal.values()) == {1}
