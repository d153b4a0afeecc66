"""What a run tells its user while it works."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

LONGEST_SILENCE = 10.0  # seconds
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
        self._listener, self._telling = listener, threading.Lock()
        self._began = self._told = time.monotonic()
        self._answers, self._waiting = 0, False
        self.notes: list[str] = []

    def stage(self, name: str) -> None:
        self._began, self._answers = time.monotonic(), 0
        self._tell({"kind": "stage", "text": name})

    @contextmanager
    def waiting_for_sites(self) -> Iterator[None]:
        self._waiting = True
        try:
            yield
        finally:
            self._waiting, self._answers = False, self._answers + 1

    @contextmanager
    def never_silent(self) -> Iterator[None]:
        """Say who is working whenever nothing else has been said for long. A long run says it less often."""
        done = threading.Event()

        def watch() -> None:
            while not done.wait(LONGEST_SILENCE / 10):
                now = time.monotonic()
                if now - self._told >= max(LONGEST_SILENCE, (now - self._began) / 10):
                    who = f"the sites are working on request {self._answers + 1}"
                    self.say(f"After {now - self._began:.0f} s, {who if self._waiting else 'the server is computing'}.")

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            yield
        finally:
            done.set()
            watcher.join()

    def round(self, number: int, rounds: int, figures: Mapping[str, float]) -> None:
        shown = ", ".join(f"{name.replace('_', ' ')} {value:.4g}" for name, value in figures.items())
        text = f"round {number}/{rounds}" + (f": {shown}" if shown else "")
        self._tell({"kind": "round", "text": text, "round": number, "rounds": rounds, "figures": dict(figures)})

    def say(self, text: str) -> None:
        self._tell({"kind": "note", "text": text})

    def warn(self, warnings: Iterable[str]) -> None:
        for warning in warnings:
            self._tell({"kind": "warning", "text": f"Warning: {warning}"})

    def note(self, text: str) -> None:
        """Say something that a reader of the result should know too."""
        self.notes.append(text)
        self.say(text)

    def _tell(self, event: Event) -> None:
        with self._telling:
            self._told = time.monotonic()
            self._listener(event)
