"""The report, which is whole on disk after every step, and says nothing of whose machine it is."""

from __future__ import annotations

import getpass
import json
import os
import platform
import re
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from fusewright.core.system.writing import replacing
from fusewright.tools.check.case import Facts

FAILURES = "failed", "crashed", "hung"

_SECRET = re.compile("KEY|TOKEN|SECRET|PASS|CREDENTIAL|AUTH", re.IGNORECASE)
_SHORTEST_SECRET = 6
# Those of an absolute path, which may have spaces if it is in quotes.
_FOLDERS = re.compile(r"""(?<=")/[^"\n]*/|(?<=')/[^'\n]*/|(?<![\w.])~?/(?:[^\s/"']+/)+""")


def anonymous(text: str) -> str:
    """Without secrets, folders outside this package, and the names of the user and the host."""
    for name, value in os.environ.items():
        if _SECRET.search(name) and len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, "<secret>")
    text = text.replace(f"{Path(__file__).parents[2]}/", "fusewright/")
    if len(home := os.path.expanduser("~")) > 1:
        text = text.replace(home, "~")
    text = _FOLDERS.sub("", text)
    names = [(platform.node(), "<host>"), (platform.node().partition(".")[0], "<host>")]
    with suppress(KeyError, OSError):  # the user may have no name
        names.append((getpass.getuser(), "<user>"))
    for name, mark in names:
        text = re.sub(rf"\b{re.escape(name)}\b", mark, text) if name else text
    return text


class CheckReport:
    def __init__(self, path: Path, machine: Facts, names: Sequence[str], command: str) -> None:
        """`command` runs the same check again."""
        self.path, self._machine, self._command = path, machine, command
        self.cases: dict[str, Facts] = {name: {"status": "not run"} for name in names}
        self._start = time.monotonic()
        self._write()

    @property
    def counts(self) -> Counter[str]:
        return Counter(each["status"] for each in self.cases.values())

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._start

    def note(self, name: str, facts: Facts) -> None:
        case = self.cases[name]
        case |= facts | {key: anonymous(facts[key]) for key in ("problem", "log") if key in facts}
        if case["status"] in FAILURES:
            case["again"] = f"{self._command} --only {name}"
        if case["status"] != "compiled":
            self._write()

    def _write(self) -> None:
        whole = {
            "all_passed": set(self.counts) == {"passed"},
            "counts": self.counts,
            "failures": [name for name, each in self.cases.items() if each["status"] in FAILURES],
            "seconds": round(self.seconds, 1),
            **self._machine,
            "cases": self.cases,
        }
        with replacing(self.path) as file:
            file.write(f"{json.dumps(whole, indent=1)}\n".encode())
