"""Harmless stand-ins for the objects that training scripts save beside their weights.

A pickle runs code by naming a class or a function. Where that name is one of plain data, such as a
numpy number or a path, torch gets one of these in its place. Any other name is still refused.
"""

import re
from pathlib import PurePosixPath
from typing import Any

import numpy as np

PLAIN_DATA = (
    r"numpy\.(dtype|ndarray|_?core\.multiarray\._reconstruct)|datetime\.\w+"
    r"|decimal\.Decimal|fractions\.Fraction|uuid\.UUID|torch\.torch_version\.TorchVersion"
)


class SavedConfig:
    """Stands in for a pickled GPTConfig. It only holds the fields."""


class SavedNamespace(SavedConfig):
    """As argparse's, which has all of a run's settings."""


class Unused:
    """Stands in for data that loading does not need."""

    def __new__(cls, *arguments: Any) -> "Unused":
        return super().__new__(cls)

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        pass


def _numpy_scalar(dtype: Unused, data: Any) -> Any:
    code = dtype.arguments[0]  # such as "f8"
    return np.frombuffer(data, code).item() if re.fullmatch(r"[fiub]\d", code) else Unused()


def _path(*parts: str) -> str:
    return str(PurePosixPath(*parts))


STAND_INS = {
    r".*Config": SavedConfig,
    r".*\.Namespace|types\.SimpleNamespace": SavedNamespace,
    r"numpy\._?core\.multiarray\.scalar": _numpy_scalar,
    r"pathlib\.(_local\.)?\w*Path": _path,
    PLAIN_DATA: Unused,
}


def stand_ins_for(names: list[str]) -> list[Any]:
    """For `torch.serialization.safe_globals`."""
    return [
        (stand_in, name)
        for name in names
        for pattern, stand_in in STAND_INS.items()
        if re.fullmatch(pattern, name)
    ]
