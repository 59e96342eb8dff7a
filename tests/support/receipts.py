"""An answer's receipt as a forger, or an earlier version, would write it."""

from kvgraft.config.home import Home
from kvgraft_worker.library import answer_receipts


def signed_again(receipt, home):
    """Signed by this home's key, whatever it says."""
    return answer_receipts._signed(answer_receipts._parsed(receipt), Home(home))


def unsigned(receipt):
    """In format 1."""
    older = {name: value for name, value in receipt.items() if name not in ("attestation", "verified")}
    if "entry" in older:
        older["entry"] = {name: value for name, value in older["entry"].items() if name != "examples"}
    return older | {"format": 1}
