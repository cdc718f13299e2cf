"""Importing this puts the checkout's package and its tests' models on the path."""

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

sys.path[1:1] = [str(ROOT / "src"), str(ROOT)]
