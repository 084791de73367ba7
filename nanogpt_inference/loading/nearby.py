"""A checkpoint cannot show which code it was trained with. But a model.py near it can."""

import os
from pathlib import Path

from nanogpt_inference import model as model_py
from nanogpt_inference.loading.syntax import reached_digest

# The digests of files that compute GPT-2. Until June 2023, nanoGPT's had the tanh GELU.
EARLY_NANOGPT = """
    1a9d682a011990bc 1dd24ef10531f58f ba038247ab77dd5e c423f14d5a3df458 f0c18c0f55b6fed3
    8a38f87373223754 2a71a2d3d165a75f 3a603f4197b5d8d1 ba057700e5a167df 0e93e048f8b824b3
    5096e7fe56284275 42f5b8bd57c977cb d3ff9094ecac2c23 26ed5fcb61af4c52 505110b7a50eb7b3
    c20b91a1e1702af9
""".split()
NANOGPT = "29b4e7b2ecefc36c 1c03ce307f3e0527".split()
RELEASED = """
    f8658ec715d2b729 00f58368a9ba2454 44fdb7d8dd023e18 c7794ce74fa3befa 9ef623a633c57f21
""".split()


def our_digest() -> str | None:
    return reached_digest(Path(model_py.__file__).read_bytes(), "GPT")


def config_for(checkpoint: Path) -> dict[str, str]:
    """What the nearest model.py adds to a checkpoint's arguments. A fork's is refused.

    The file is only parsed, and never run.
    """
    as_named, as_stored = Path(os.path.abspath(checkpoint)), checkpoint.resolve()
    for folder in (*as_named.parents[:3], *as_stored.parents[:3]):
        file = folder / "model.py"
        if digest := _digest_of(file):
            if digest in EARLY_NANOGPT:
                return {"gelu": "tanh"}
            if digest in NANOGPT or digest in RELEASED or digest == our_digest():
                return {}
            raise ValueError(
                f"{checkpoint} lies near a model.py that is not nanoGPT's or ours: to run that "
                f"code, give `model`={file}, and for plain GPT-2 an empty `model`="
            )
    return {}


def _digest_of(file: Path) -> str | None:
    """None unless it defines GPT."""
    if not file.is_file():
        return None
    source = file.read_bytes()
    try:
        return reached_digest(source, "GPT")
    except (SyntaxError, ValueError):
        return "unreadable" if b"class GPT" in source else None
