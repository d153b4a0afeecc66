"""What a run tells its user while it works."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

Event = dict[str, Any]
Listener = Callable[[Event], None]
Advance = Callable[[int, int], None]
"""Is told how many rows of how many are done."""


def unwatched(_done: int, _rows: int) -> None:
    pass


def unheard(_event: Event) -> None:
    pass


class Progress:
    """Hands events to a listener, and keeps the notes for the result."""

    def __init__(self, listener: Listener = unheard) -> None:
        self._listener = listener
        self.notes: list[str] = []

    def stage(self, name: str) -> None:
        self._listener({"kind": "stage", "text": name})

    def round(self, number: int, rounds: int, figures: Mapping[str, float]) -> None:
        shown = ", ".join(f"{name.replace('_', ' ')} {value:.4g}" for name, value in figures.items())
        text = f"round {number}/{rounds}" + (f": {shown}" if shown else "")
        self._listener({"kind": "round", "text": text, "round": number, "rounds": rounds, "figures": dict(figures)})

    def say(self, text: str) -> None:
        self._listener({"kind": "note", "text": text})

    def warn(self, warnings: Iterable[str]) -> None:
        for warning in warnings:
            self._listener({"kind": "warning", "text": f"Warning: {warning}"})

    def note(self, text: str) -> None:
        """Say something that a reader of the result should know too."""
        self.notes.append(text)
        self.say(text)
