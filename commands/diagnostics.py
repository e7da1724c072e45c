"""Turns a command's errors and signals into one line on stderr and an exit status."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator

from bitfold.errors import BitfoldError

FAILURE_STATUS = 1
_SIGNAL_STATUS_BASE = 128  # A shell reports death by a signal as this plus the signal's number.
_SIGPIPE = 13


class _Terminated(KeyboardInterrupt):
    """A termination signal. It is a `KeyboardInterrupt`, so the same cleanup code runs."""


def run_command(function: Callable[[], int | None]) -> int:
    """Call `function`, and return the exit status of the process."""
    try:
        with _convert_signals_to_interrupts():
            status = function() or 0
            if sys.stdout is not None:
                sys.stdout.flush()
            return status
    except BitfoldError as error:
        print_diagnostic(str(error))
    except MemoryError:
        print_diagnostic("out of memory")
    except KeyboardInterrupt as error:
        print_diagnostic("interrupted")
        return _SIGNAL_STATUS_BASE + int(
            error.args[0] if isinstance(error, _Terminated) else signal.SIGINT
        )
    except BrokenPipeError:
        discard_stdout()
        return _SIGNAL_STATUS_BASE + _SIGPIPE
    except OSError as error:
        print_diagnostic(_format_os_error(error))
    return FAILURE_STATUS


def print_diagnostic(message: str) -> None:
    """Print `message` as one line on stderr. A failure to write it is ignored."""
    if sys.stderr is None:  # It is closed, and `print` would write into the data on stdout.
        return
    with contextlib.suppress(OSError):
        print(f"bitfold: {escape_control_characters(message)}", file=sys.stderr, flush=True)


def print_file_diagnostic(name: str, problem: Exception | str) -> None:
    """Print `problem` as one line on stderr, prefixed with the file name `name` exactly once."""
    reason = _format_os_error(problem) if isinstance(problem, OSError) else str(problem)
    print_diagnostic(reason if reason.startswith(f"{name}: ") else f"{name}: {reason}")


def escape_control_characters(text: str) -> str:
    """Return `text` with control characters escaped, so that a file name cannot control the
    terminal.
    """
    return "".join(
        character if character.isprintable() else ascii(character)[1:-1] for character in text
    )


def discard_stdout() -> None:
    """Redirect stdout to the null device, so that the flush at exit does not fail again."""
    with contextlib.suppress(OSError, ValueError), open(os.devnull, "wb") as null_file:
        os.dup2(null_file.fileno(), sys.stdout.fileno())


def _format_os_error(error: OSError) -> str:
    return (f"{error.filename}: " if error.filename else "") + (error.strerror or str(error))


@contextlib.contextmanager
def _convert_signals_to_interrupts() -> Iterator[None]:
    """Raise `_Terminated` on SIGTERM and SIGHUP, unless they are ignored or already handled."""

    def raise_terminated(signal_number: int, _frame: object) -> None:
        raise _Terminated(signal_number)

    with contextlib.ExitStack() as exit_stack:
        if threading.current_thread() is threading.main_thread():
            for signal_number in (signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):
                if signal.getsignal(signal_number) == signal.SIG_DFL:
                    exit_stack.callback(
                        signal.signal, signal_number, signal.signal(signal_number, raise_terminated)
                    )
        yield
