"""The command `doctor`."""

import typer

import kvgraft
from kvgraft_cli.common import options, output


def doctor(namespace: options.Namespace = None, as_json: options.Json = False) -> None:
    """Check the disk, key, registry, token, bucket, log, trust and kernel, and say how to mend each."""
    checks = kvgraft.doctor(namespace=namespace)
    code = next((check.exit_code for check in checks if check.exit_code), 0)
    rows: list[tuple[str, str, str]] = []
    for check in checks:
        rows.append((check.status, check.name, check.detail))
        if check.remedy:
            rows.append(("", "", check.remedy))
    facts = [
        {"name": c.name, "status": c.status, "detail": c.detail, "remedy": c.remedy or None} for c in checks
    ]
    output.report(as_json, {"ok": not code, "checks": facts}, output.table(rows))
    raise typer.Exit(code)
