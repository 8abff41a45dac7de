"""The exception for invalid user input, and helpers that build its messages."""

from collections.abc import Sequence


class UserError(ValueError):
    """An error that the user can correct. Its message names the parameter, value or file."""


def require(condition: bool, message: str) -> None:
    """Raises `UserError(message)` if `condition` is false."""
    if not condition:
        raise UserError(message)


def format_item_list(items: Sequence[object], limit: int = 5) -> str:
    """Formats the first `limit` of `items` as indented lines to append to a message."""
    remainder = [f"and {len(items) - limit} more"] if len(items) > limit else []
    return "".join(f"\n  {line}" for line in (*items[:limit], *remainder))
