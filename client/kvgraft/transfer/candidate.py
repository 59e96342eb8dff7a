"""What a source hands over when it has read a chunk, and how that is verified on the caller's own thread."""

from kvgraft.base.moves import Move
from kvgraft.formats import codec
from kvgraft.formats.manifest import Chunk


class Candidate:
    """One copy of a chunk, which a source has read and nobody has verified yet.

    The source never judges it. To verify it is to make its `move`, which writes the content to the target
    and hashes it. If the digest is right, `accept` is called. If not, `retry` is, and the candidate that this
    returns is verified in turn. However it ends, `close` is called on the last candidate.

    These calls may come from different threads, but never at the same time.
    """

    def __init__(self, move: Move) -> None:
        self.move = move

    def accept(self) -> None:
        """Do what may only be done with a verified chunk, such as keeping it in the local cache."""

    def retry(self, error: Exception) -> "Candidate":
        """Read another copy in place of this one, or raise if there is none to try.

        `error` is an `IntegrityError` if the digest was wrong. Any other means that the move failed.
        """
        raise error

    def close(self) -> None:
        """Release any file that is held. What was not accepted leaves nothing behind."""


def verify(chunk: Chunk, candidate: Candidate) -> Move:
    """Verify a chunk on this thread, with as many retries as its source offers. Returns the sound move."""
    try:
        while error := _failure_of(chunk, candidate):
            candidate = candidate.retry(error)
        candidate.accept()
        return candidate.move
    finally:
        candidate.close()


def _failure_of(chunk: Chunk, candidate: Candidate) -> Exception | None:
    try:
        codec.verify(candidate.move, chunk)
    except Exception as error:
        return error
    return None
