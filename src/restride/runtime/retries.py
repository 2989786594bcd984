"""Trying a build again. Its failure may pass, as when a compiler is killed, or last, and each try takes seconds."""

import time

PROMPT_TRIES = 3
BACKOFF = 4


class Retries:
    """The first few tries may come at once. Then the pauses grow, and the tries take ever less of a program's time."""

    def __init__(self) -> None:
        self.failures, self.reason, self._due = 0, "", 0.0

    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def failed(self, started: float, reason: str) -> None:
        """`started` is by `time.monotonic`."""
        self.failures, self.reason, now = self.failures + 1, reason, time.monotonic()
        if self.failures >= PROMPT_TRIES:
            self._due = now + (now - started) * BACKOFF ** (1 + self.failures - PROMPT_TRIES)
