"""What is kept of a kernel's IR beside its machine code."""

from __future__ import annotations

from dataclasses import replace

from fusewright.kernel import ir


def outline(kernel: ir.Kernel) -> ir.Kernel:
    """Keeps the first statement of each kind, as a device asks only which kinds a kernel uses."""
    first: dict[type, ir.Statement] = {}
    for statement in ir.walk(kernel.body):
        if isinstance(statement, ir.Roles):
            roles = tuple(replace(role, body=()) for role in statement.roles)
            if ir.Roles not in first or roles[0].registers:
                first[ir.Roles] = replace(statement, roles=roles)
        elif not isinstance(statement, ir.If | ir.Loop):
            first.setdefault(type(statement), statement)
    return replace(kernel, body=tuple(replace(each, line="") for each in first.values()))
