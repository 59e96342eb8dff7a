"""What `ls`, `inspect`, `verify` and `erase` do with conversations."""

from collections import Counter
from dataclasses import asdict

import kvgraft
from kvgraft import InvalidInput
from kvgraft.base import units
from kvgraft_cli.common import output

_STATES = {"exact": "exact", "served": "served: a batching server computed it, so it is never replayed"}


def show(registry: kvgraft.Registry, caller: str | None, as_json: bool) -> None:
    """List a namespace's conversations, or one caller's."""
    found = list(registry.conversations.list(caller))
    if not (found or as_json):
        output.note(f"No conversations{' of that caller' if caller else ''} in {registry.namespace}.")
        return
    rows = [("DIGEST", "CALLER", "FINGERPRINT", "MODEL", "STATE", "TURNS", "TOKENS", "LAST TURN", "EXPIRES")]
    rows += [
        (
            each.digest[:19],
            each.caller[7:19],
            each.fingerprint[7:19],
            each.model or "-",
            each.state,
            f"{each.turns:,}",
            f"{each.tokens:,}",
            output.when(each.stored_at),
            output.when(each.expires_at),
        )
        for each in found
    ]
    output.report(as_json, [asdict(each) for each in found], output.table(rows))


def describe(registry: kvgraft.Registry, reference: str, *, verify: bool, as_json: bool) -> None:
    """Show one conversation, after checking it if asked."""
    found = registry.conversations.describe(reference, verify=verify)
    rows = [
        ("digest", found.digest),
        ("conversation", f"{output.counted(found.tokens, 'token')} in {output.counted(found.turns, 'turn')}"),
        ("state", f"{_STATES[found.state]}; {units.spell_size(found.size)}"),
        ("model", found.model or "-"),
        ("fingerprint", found.fingerprint),
        *(("computed on", hardware) for hardware in found.hardware),
        *(("signed by", key) for key in found.signers),
        ("trusted", f"no: {found.refusal}" if found.refusal else "yes"),
    ]
    if verify:
        rows.append(("verified", "its signatures, and the hash of each pack"))
    output.report(as_json, asdict(found) | ({"verified": True} if verify else {}), output.table(rows))


def erase(namespaces: list[str], caller: str, *, dry_run: bool, is_confirmed: bool, as_json: bool) -> None:
    """Erase one caller's conversations from some namespaces, after saying how many there are."""
    count = 0
    for namespace in namespaces:
        with kvgraft.connect(namespace=namespace) as registry:
            count += sum(1 for _ in registry.conversations.list(caller))
    where = ", ".join(namespaces)
    planned = f"That caller has {output.counted(count, 'conversation')} in {where}."
    if dry_run:
        return output.report(as_json, {"conversations": count, "dry_run": True}, planned)
    output.note(planned)
    if not (is_confirmed or output.consents("Erase them, and empty every worker's memory?")):
        raise InvalidInput("nothing was erased: confirm on a terminal, or pass --yes")
    done: Counter[str] = Counter()
    for namespace in namespaces:
        with kvgraft.connect(namespace=namespace) as registry:
            done.update(asdict(registry.conversations.erase(caller)))
    erased = (
        f"{output.counted(done['conversations'], 'conversation')} ({units.spell_size(done['stored_bytes'])})"
    )
    said = f"Erased {erased}. Workers empty their memory when they next read the log."
    output.report(as_json, {**done, "dry_run": False}, said)
