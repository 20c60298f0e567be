"""How long operations report on their way."""

from collections.abc import Callable

Progress = Callable[[int, int], None]
"""Called with the bytes done so far, and an estimate of all of them."""
