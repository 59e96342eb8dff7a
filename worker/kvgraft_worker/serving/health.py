"""Whether the model still runs. After some errors, such as most of CUDA's, it never does again."""

import logging
from collections.abc import Callable

log = logging.getLogger("kvgraft")


class ModelServerHealth:
    """Judged by a probe of the server's own, so that no bad request can make it unhealthy."""

    def __init__(self, probe: Callable[[], object]) -> None:
        self._probe = probe
        self.is_ok = True

    def check(self) -> None:
        """Run the probe. Call it on the model's thread."""
        try:
            self._probe()
        except Exception:
            if self.is_ok:
                log.exception("the model does not run, so this server is unhealthy: restart it")
            self.is_ok = False
        else:
            if not self.is_ok:
                log.warning("the model runs again")
            self.is_ok = True

    def check_if_failing(self) -> None:
        """Notice a recovery, for which no request may come: a load balancer has stopped sending them."""
        if not self.is_ok:
            self.check()
