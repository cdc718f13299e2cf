"""Prints figures as they come, and keeps one failure from losing the others."""

import traceback
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(frozen=True)
class Figure:
    name: str
    seconds: float
    notes: str = ""
    problem: str | None = None  # how its result is wrong


class Report:
    def __init__(self):
        self.failures = []
        self._case, self._peers = "", []

    @contextmanager
    def attempt(self, name):
        try:
            yield
        except Exception:
            self.failures.append(f"{self._case}: {name}" if self._case else name)
            print(f"  {name} FAILED\n{traceback.format_exc(limit=-6)}", flush=True)

    def begin(self, case):
        self._case, self._peers = case, []
        print(f"\n{case}", flush=True)

    def peer(self, figure):
        self._peers.append(figure)
        self._print(figure, "")

    def ours(self, figure):
        """Its speed is relative to the fastest peer that came before it."""
        best = min(self._peers, key=lambda peer: peer.seconds, default=None)
        self._print(figure, f"{best.seconds / figure.seconds:.2f}x {best.name}" if best else "")

    def _print(self, figure, speed):
        if figure.problem:
            self.failures.append(f"{self._case}: {figure.name}")
        words = filter(None, [speed, figure.notes, figure.problem and f"WRONG: {figure.problem}"])
        print(f"  {figure.name:32}{figure.seconds * 1e6:11,.1f} us  {'; '.join(words)}", flush=True)

    def close(self):
        """Gives the exit status."""
        for failure in self.failures:
            print(f"failed: {failure}", flush=True)
        return int(bool(self.failures))


def parse_suites(parser, suites):
    """Adds suites to a command line. Naming none runs them all."""
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(suites))
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(suites):
        parser.error(f"there is no suite {min(unknown)!r}")
    arguments.suites = arguments.suites or list(suites)
    return arguments
