"""How a command ends: notices and refusals are one line each, and interruptions are quiet."""

import io
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from nanogpt_inference import lesson


def _quiet_about_ctrl_c(kind: type[BaseException], *details: Any) -> None:
    if kind is not KeyboardInterrupt:
        sys.__excepthook__(kind, *details)


def quiet_ctrl_c() -> None:
    """Call this before the slow imports."""
    sys.excepthook = _quiet_about_ctrl_c


def sample() -> None:
    quiet_ctrl_c()
    lesson.load("sample").main()


def bench() -> None:
    quiet_ctrl_c()
    lesson.load("bench").main()


def notice(message: Any, *_: Any) -> None:
    print(" ".join(str(message).split("\n")), file=sys.stderr)


@contextmanager
def one_line_errors() -> Iterator[None]:
    import torch

    if isinstance(sys.stdout, io.TextIOWrapper):  # a model writes any character, in any locale
        sys.stdout.reconfigure(encoding="utf-8")
    warnings.showwarning = notice  # type: ignore[assignment]
    try:
        yield
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    except BrokenPipeError:  # the reader has enough, as with `| head`; the last flush must not fail
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except torch.OutOfMemoryError:
        notice("error: out of GPU memory: lower the batch size or --max_new_tokens")
        raise SystemExit(2) from None
    except (ValueError, OSError, FloatingPointError) as error:
        notice(f"error: {error}")
        raise SystemExit(2) from None
