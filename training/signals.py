"""Graceful shutdown: a signal ends the run after the current step, and the model is exported."""

import signal
import threading
from typing import Any

_STOP_SIGNALS = [  # Job schedulers announce a time limit with SIGUSR1.
    getattr(signal, name)
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1")
    if hasattr(signal, name)
]


class StopRequest:
    """A context manager in which a stop signal sets `is_requested`. A later SIGINT aborts the run.

    Other signals never abort, since they can be delivered twice: by a closing terminal and its
    shell, or to a process group and again by the parent. An ignored signal (`nohup`) stays ignored.
    """

    def __init__(self) -> None:
        self.is_requested = False
        self._previous_handlers: dict[int, Any] = {}

    def __enter__(self) -> None:
        if threading.current_thread() is threading.main_thread():
            handlers = {
                signal_number: signal.getsignal(signal_number) for signal_number in _STOP_SIGNALS
            }
            self._previous_handlers = {
                n: h for n, h in handlers.items() if h not in (signal.SIG_IGN, None)
            }
        self.install_handlers()

    def __exit__(self, *_: object) -> None:
        for signal_number, handler in self._previous_handlers.items():
            signal.signal(signal_number, handler)

    def install_handlers(self) -> None:
        """Install the signal handlers, replacing any that were installed since `__enter__`."""
        for signal_number in self._previous_handlers:
            signal.signal(signal_number, self._handle_signal)

    def _handle_signal(self, signal_number: int, _frame: object) -> None:
        if self.is_requested and signal_number == signal.SIGINT:
            raise KeyboardInterrupt
        self.is_requested = True
