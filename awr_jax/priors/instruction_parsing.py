"""Finds the weather that an English instruction asks to remove, by keyword rules.

A text embedding shows which weather "remove the fog but keep it dark" mentions, but not which verb
goes with which. Here each clause gets a polarity, which applies to the weather that it mentions.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from awr_jax.weather_types import CLEAR, WEATHER_TYPES, Mixture


def _compile_words(patterns: str) -> re.Pattern[str]:
    """Returns a pattern for words that start with one of `patterns`, in which `_` is a space."""
    return re.compile(rf"\b(?:{'|'.join(patterns.split()).replace('_', ' ')})")


_MENTIONS = {
    "rain": _compile_words(
        r"(?:de-?)?rain(?!bow) drizzl downpour shower drop(?:let|s) (?<!snow_)streaks dry wet "
        r"monsoon pour cloudburst falling_water"
    ),
    "snow": _compile_words(r"(?:de-?)?snow flake flurr blizzard sleet"),
    "haze": _compile_words(
        r"(?:de-?|un)?(?:haz[eiy]|fog|mist(?!ak)) smog smok[ey] veil murk milky washed.out "
        r"visibility pollution vapou?r pea.soup"
    ),
    "lowlight": _compile_words(
        r"dark dim(?:\b|[lmn]) bright(?!_(?:streak|spot|speck|flake|line|dot)) (?:under-?)?expos "
        r"(?:re|day)?light(?:er|en\w*|ing|ness|s)?\b(?!_(?:rain|snow|fog|haze|mist|drizzle)) "
        r"shadow gloom night low.key blacks ev\b illuminat dusk twilight lit\b "
        r"(?:a|one|two|\d)_stops?\b (?:nearly|almost|pitch).black"
    ),
}
_KEEP = _compile_words(
    r"keep kept leav(?:e|ing)(?!_out) left\b preserv retain maintain stay "
    r"remain(?:s|\b) spar(?:e|ing) ignor protect hold hang_on stick_with carry_on continu surviv "
    r"hands_off save\b untouched unchanged intact alone still\b same\b as_(?:it_)?is\b intention "
    r"deliberat on_purpose meant_to do_nothing"
)
_REMOVE = _compile_words(
    r"remov (?:de-?|un)(?:rain|snow|haz|fog|mist) rid\b eras eliminat delet clear clean fix "
    r"correct reduc suppress strip wip(?:e|ing) cut los(?:e|ing) drop\b ditch kill banish zap "
    r"lift rais boost bump push increas open add\b brighten brighter lighten lighter relight "
    r"illuminat touch retouch chang alter mess deal heal stop(?:\b|p) tak(?:e|en|ing) "
    r"scrub scrap nix (?<!washed.)out\b away (?<!signed_)off\b up\b gone\b go(?:es)?\b minus "
    r"none_of disappear vanish less\b free\b too\b annoy distract ruin spoil bother bugs? hate "
    r"problem bad\b awful terrible ugly obscur block hid"
)
_APPROVE = _compile_words(
    r"(?<!look_)(?<!looks_)like[sd]?\b love want(?!\w*_(?:you|it|to)\b) prefer enjoy fine\b good\b "
    r"great perfect nice beautiful lovely gorgeous ok(?:ay)?\b"
)
_NEGATION = _compile_words(r"no\b not\b never without except rather_than instead_of \w+n['’]t dont")
_SEPARATOR = re.compile(
    r"(, and\b|[.;!?:,/&]|\s[-–—+]+\s|\b(?:and|n|but|yet|so|because|(?:al)?though|however|then)\b"
    r"|(?=\b(?:while|without|except|rather than|instead of|not the)\b))"
)
_MAX_ITEM_WORDS = 3


class _Clause(NamedTuple):
    weather_types: set[str]
    polarity: bool | None  # True to remove them, False to keep them, and None if it does not say.


def parse_instruction(instruction: str) -> Mixture | None:
    """Returns the weather types to remove, `(CLEAR,)` for none, or None if it does not say."""
    text = instruction.lower()
    clauses = list(_parse_clauses(text))
    included, excluded, unspecified = (
        {name for clause in clauses if clause.polarity is value for name in clause.weather_types}
        for value in (True, False, None)
    )
    if included or excluded or unspecified:
        selected = included or unspecified - excluded or set(WEATHER_TYPES) - excluded
        return tuple(name for name in WEATHER_TYPES if name in selected) or (CLEAR,)
    only_excludes = {clause.polarity for clause in clauses} - {None} == {False}
    return (CLEAR,) if only_excludes and not _APPROVE.search(text) else None


def _parse_clauses(text: str) -> Iterator[_Clause]:
    """Yields the clauses of `text`. One that is incomplete is merged with its neighbor."""
    parts, previous = _SEPARATOR.split(text), _Clause(set(), None)
    for separator, words in zip(["", *parts[1::2]], parts[::2], strict=True):
        if not words.strip():
            continue
        types = {name for name, pattern in _MENTIONS.items() if pattern.search(words)}
        polarity = _get_polarity(words, previous.polarity)
        is_short = len(words.split()) <= _MAX_ITEM_WORDS
        is_list_item = separator in ("and", "&", "/") or (separator.startswith(",") and is_short)
        if polarity is None and is_list_item:  # "Remove the rain, snow and fog"
            polarity = previous.polarity
        # "Make the snow and fog disappear", or "the fog is the point, so keep it"
        if previous.polarity is None and (separator == "and" or not types):
            types |= previous.weather_types
        else:
            yield previous
        previous = _Clause(types, polarity)
    yield previous


def _get_polarity(clause: str, previous: bool | None) -> bool | None:
    negation = _NEGATION.search(clause)
    for pattern, polarity in ((_KEEP, False), (_REMOVE, True), (_APPROVE, False)):
        if pattern.search(clause):
            return polarity != bool(negation)
    if negation:  # "No rain" removes it, while "not the rain" contradicts the previous clause.
        return negation[0] in ("no", "without") or not previous
    return None
