"""Linux's control groups, which ration a container's time and memory."""

from __future__ import annotations

from pathlib import Path


def folders(controller: str, root: Path) -> list[Path]:
    """The folders of this process's groups and of their ancestors, under cgroup v1 or v2."""
    mount = root / "sys/fs/cgroup"
    groups = [mount, mount / controller]
    for entry in read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = entry.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(name.lstrip("/"))
            base = mount / controller if controllers else mount
            groups += [base / group for group in (own, *own.parents)]
    return list(dict.fromkeys(groups))


def read(path: Path) -> str:
    """A file that this system may not have."""
    try:
        return path.read_text()
    except OSError:
        return ""
