"""Errors from fetching and loading a model, as one line."""

from collections.abc import Iterator
from contextlib import contextmanager

from kvgraft.errors import Denied, InvalidInput, KvgraftError, NotFound, Unreachable


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__


@contextmanager
def as_storage_error(what: str) -> Iterator[None]:
    """Turn a failure to get a model's files into a short error of kvgraft's.

    The libraries raise many kinds of error, each with a page of text.
    """
    try:
        yield
    except KvgraftError:
        raise
    except Exception as error:
        from huggingface_hub import errors as hub_errors

        causes = list(_causes(error))
        statuses = {getattr(getattr(cause, "response", None), "status_code", None) for cause in causes}
        if any(isinstance(cause, hub_errors.GatedRepoError) for cause in causes):
            raise Denied(f"{what} is gated: accept its terms on the hub, and set HF_TOKEN") from error
        if statuses & {401, 403, 404} or any(isinstance(c, hub_errors.HFValidationError) for c in causes):
            raise NotFound(f"there is no {what}: it is not a folder, and the hub does not have it") from error
        if any(isinstance(cause, hub_errors.LocalEntryNotFoundError) for cause in causes):
            raise NotFound(f"there is no {what} on this machine, and the hub did not provide it") from error
        kind = (
            Unreachable
            if any(isinstance(c, ConnectionError | TimeoutError) for c in causes)
            else InvalidInput
        )
        raise kind(
            f"cannot load the {what}: {(str(error).strip() or repr(error)).splitlines()[0]:.300}"
        ) from error
