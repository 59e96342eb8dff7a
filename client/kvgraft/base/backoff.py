"""Trying again after a failure. Every retry in kvgraft starts from `retrying`."""

import random
from typing import Any

import tenacity

_FIRST_PAUSE_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 2.0

# Not the global generator, whose sequence the program may have seeded and may depend on.
_jitter = random.SystemRandom()


def pause(failures: int) -> float:
    """Return the seconds to wait after so many earlier failures.

    The pause doubles each time, and is spread so that clients do not come back together.
    """
    longest = min(_LONGEST_PAUSE_SECONDS, _FIRST_PAUSE_SECONDS * 2.0 ** min(failures, 16))
    return longest * _jitter.uniform(0.5, 1)


class _Retrying(tenacity.Retrying):
    """Lets go of an error as it raises it.

    tenacity would keep the error in a frame of its own traceback. That circle holds every caller's frame,
    with the chunks in it, until Python next looks for garbage.
    """

    def iter(self, retry_state: tenacity.RetryCallState) -> Any:
        try:
            return super().iter(retry_state)
        except BaseException:
            retry_state.outcome = None
            raise


def retrying(*errors: type[BaseException], attempts: int | None = None, **settings: Any) -> tenacity.Retrying:
    """Make a retrier that pauses after each of these errors, and in the end raises the last one.

    `settings` are tenacity's own, and replace the defaults.
    """
    defaults: dict[str, Any] = {
        "retry": tenacity.retry_if_exception_type(errors),
        "stop": tenacity.stop_never if attempts is None else tenacity.stop_after_attempt(attempts),
        "wait": lambda state: pause(state.attempt_number - 1),
        # Not `reraise`, whose frame would keep the error too.
        "retry_error_callback": lambda state: state.outcome.result(),
    }
    return _Retrying(**defaults | settings)
