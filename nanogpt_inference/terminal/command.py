"""How a command ends: a notice or a refusal is one line, and Ctrl-C is quiet."""

import io
import os
import re
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from nanogpt_inference.backends.memory import is_out_of_memory

REFUSALS = (ValueError, OSError, FloatingPointError)


class Terminated(KeyboardInterrupt):
    """By SIGTERM."""


def notice(message: Any, *_: Any) -> None:
    """The library's messages name an argument as `this`, which a command calls --this."""
    print(re.sub(r"`([a-z_]+)`", r"--\1", " ".join(str(message).split("\n"))), file=sys.stderr)


@contextmanager
def one_line_errors() -> Iterator[None]:
    # Under python -u nothing is buffered, and a signal would cut a write short.
    if isinstance(getattr(sys.stdout, "buffer", None), io.FileIO):
        sys.stdout = open(sys.stdout.fileno(), "w", closefd=False)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model writes any character, in any locale
        sys.stdout.reconfigure(encoding="utf-8")
    sys.stderr = sys.stderr or open(os.devnull, "w")  # or notices would go among the samples
    warnings.showwarning = notice  # type: ignore[assignment]
    refusals = () if os.environ.get("NANOGPT_TRACEBACK") else REFUSALS
    try:
        yield
    except KeyboardInterrupt as interrupt:
        raise SystemExit(143 if isinstance(interrupt, Terminated) else 130) from None
    except BrokenPipeError:  # the reader has enough, as with `| head`
        pass
    except refusals as error:
        notice(f"error: {error}")
        raise SystemExit(2) from None
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        notice("error: out of memory: use a smaller model, batch or --max_new_tokens")
        raise SystemExit(2) from None
    finally:
        try:
            sys.stdout.flush()
        except OSError:  # send the rest nowhere, or Python's last flush would fail too
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@contextmanager
def deferred_interrupts() -> Iterator[Callable[[], None]]:
    """Ctrl-C and SIGTERM take effect when the yielded function is called, so never in mid-line.

    A second one takes effect at once.
    """
    pending: list[KeyboardInterrupt] = []

    def check() -> None:
        if pending:
            raise pending[0]

    def note(number: int, _: Any) -> None:
        check()
        pending.append(KeyboardInterrupt() if number == signal.SIGINT else Terminated())

    handlers = {}
    may_handle = threading.current_thread() is threading.main_thread()
    for number in (signal.SIGINT, signal.SIGTERM):
        if may_handle and signal.getsignal(number) != signal.SIG_IGN:
            handlers[number] = signal.signal(number, note)
    try:
        yield check
        check()
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
