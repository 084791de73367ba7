"""The top-level model.py, under a name that a user's own model.py does not hide."""

import sys
from typing import TYPE_CHECKING

from nanogpt_inference import lesson

if TYPE_CHECKING:
    from model import *  # noqa: F403
else:
    sys.modules[__name__] = lesson.load("model")
