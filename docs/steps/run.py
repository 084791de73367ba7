"""Run the lesson as it stands after one of its steps: python docs/steps/run.py --step=2

The files of that step are its stage. Stage 1 is 1-baseline.py, as model.py, and each diff makes
the next one.
"""

import importlib
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

STEPS = Path(__file__).resolve().parent
ROOT = STEPS.parent.parent
sys.path.insert(0, str(ROOT))

import flashinfer_stand_in  # noqa: E402
import graph_stand_in  # noqa: E402

from nanogpt_inference.benchmark.peak import watch_memory  # noqa: E402
from nanogpt_inference.checks import check, checked_sampling  # noqa: E402
from nanogpt_inference.common import device_of  # noqa: E402
from nanogpt_inference.configurator import parse, setting  # noqa: E402
from nanogpt_inference.engines import choice  # noqa: E402
from nanogpt_inference.loading import checkpoint  # noqa: E402
from nanogpt_inference.loading.tokenizer import Tokenizer  # noqa: E402
from nanogpt_inference.model import GPT  # noqa: E402
from nanogpt_inference.terminal import command  # noqa: E402

DIFFS = ["2-kv-cache.diff", "3-flashinfer.diff", "4-cuda-graphs.diff"]
FILES = ["model.py", "sample.py"]


@dataclass
class Settings:
    """Sample through the model.py of one step of the lesson, and measure it."""

    step: int = setting(1, "1: the baseline, 2: the KV cache, 3: FlashInfer, 4: CUDA graphs")
    folder: str = setting("", "keep the stage here; the next run uses it as you edit it", path=True)
    start: str = setting("The best way to learn is", "the prompt")
    max_new_tokens: int = setting(100, "tokens to make")
    batch_size: int = setting(1, "rows made at once; the first is printed")
    temperature: float = setting(0.8, "as in sample.py")
    top_k: int | None = setting(200, "as in sample.py")
    top_p: float | None = setting(None, "as in sample.py; from step 3 on")
    seed: int = setting(1337, "as in sample.py")
    init_from: str = setting("gpt2", "as in sample.py", path=True)
    device: str = setting("auto", "as in sample.py")


def build(step: int, folder: Path) -> None:
    """Write the stage's files into a folder that has none yet."""
    with tempfile.TemporaryDirectory() as work:
        shutil.copy(STEPS / "1-baseline.py", Path(work, "model.py"))
        subprocess.run(["git", "init", "-q"], cwd=work, check=True)
        for diff in DIFFS[: step - 1]:
            subprocess.run(["git", "apply", str(STEPS / diff)], cwd=work, check=True)
        folder.mkdir(parents=True, exist_ok=True)
        for file in Path(work).glob("*.py"):
            shutil.copy(file, folder)
    (folder / f"step-{step}").touch()


def stage_in(folder: Path, step: int) -> None:
    """Make `import model` and `import sample` give the stage, which is built unless it is there."""
    if (folder / f"step-{step}").exists():
        command.notice(f"running the files that are in {folder}")
    elif any((folder / name).exists() for name in FILES):
        raise ValueError(f"{folder} holds files that are not step {step}: choose another `folder`")
    else:
        build(step, folder)
    sys.path.insert(0, str(folder))
    sys.modules.pop("model", None)
    sys.modules.pop("sample", None)


def engine_options(s: Settings) -> dict[str, Any]:
    """The arguments that the stage's `generate` has gained since step 1.

    Its default engine would go around a mistake in the cache, which an exercise wants to show.
    """
    if s.step == 1:
        return {}
    options: dict[str, Any] = {}
    parts: dict[str, Any] = {"cache": True}
    if s.step >= 3:
        options["top_p"] = s.top_p
        parts["sampler"] = importlib.import_module("sample").sample_by_rejection
    if s.step == 4:
        parts["graphs"] = True
    return options | {"engine": importlib.import_module("model").Engine(**parts)}


def install_stand_ins(step: int, model: GPT) -> list[str]:
    """Stand in for what the step needs and this machine lacks. Return the names of those."""
    lacking = []
    sampling = choice.table()["sampling"]
    if step >= 3 and (
        why := choice.obstacle(sampling, model, choice.LoadOptions(engine="sampling"))
    ):
        command.notice(f"using a stand-in for FlashInfer, which {why}")
        sys.modules["flashinfer"] = flashinfer_stand_in
        lacking.append("FlashInfer")
    if step == 4 and device_of(model).type != "cuda":
        graph_stand_in.install()
        lacking.append("CUDA graphs")
    return lacking


def as_stage(model: GPT) -> Any:
    """The stage's GPT, with this model's weights."""
    stage = importlib.import_module("model")
    with torch.device("meta"):
        staged = stage.GPT(stage.GPTConfig(**vars(model.config)))
    staged.load_state_dict(model.state_dict(), assign=True)
    return staged.eval()


def timed(generate: Callable[[int], torch.Tensor], n: int) -> tuple[list[int], float]:
    began_at = time.perf_counter()
    first_row = generate(n)[0].tolist()  # which waits for the GPU
    return first_row, time.perf_counter() - began_at


def run(s: Settings, model: GPT, tokenizer: Tokenizer, prompt: list[int]) -> None:
    device = device_of(model)
    lacking = install_stand_ins(s.step, model)

    prompts = torch.tensor([prompt] * s.batch_size, device=device)
    staged = as_stage(model)
    options = engine_options(s)
    generate = partial(
        staged.generate, prompts, temperature=s.temperature, top_k=s.top_k, **options
    )
    generate(2)  # the first call loads kernels and weights, which would spoil the figures

    peak_memory = watch_memory(device)
    _, first_token = timed(generate, 1)
    torch.manual_seed(s.seed)
    passes = []  # the tokens in each. A replay runs no Python, and so no hook.
    staged.transformer.wte.register_forward_pre_hook(lambda _, ids: passes.append(ids[0].numel()))
    tokens, seconds = timed(generate, s.max_new_tokens)
    peak = peak_memory()
    print(tokenizer.decode(tokens))
    print("---------------")
    print(f"step {s.step} on {device.type}")
    print(f"Python ran the model {len(passes)} times, on {sum(passes):,} tokens")
    if lacking:
        print(f"a stand-in ran for {' and for '.join(lacking)}, so these figures mean nothing:")
    print(f"{s.batch_size * s.max_new_tokens / seconds:,.1f} tokens/s")
    print(f"time to first token {first_token * 1e3:,.1f} ms")
    print(f"peak memory {peak / 1e9:.2f} GB" if peak else "peak memory: not known on this system")


def read_settings() -> Settings:
    s = Settings(**parse(Settings, sys.argv[1:]))
    check("`step`", s.step, 1, 4)
    check("`max_new_tokens`", s.max_new_tokens, 1)
    check("`batch_size`", s.batch_size, 1)
    checked_sampling(s.temperature, s.top_k, s.top_p)
    if not s.start:
        raise ValueError("`start` is empty: give it text")
    if s.top_p is not None and s.step < 3:
        raise ValueError("`top_p` comes with step 3: leave it out")
    return s


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        with command.one_line_errors():
            s = read_settings()
            stage_in(Path(s.folder or scratch), s.step)
            model, tokenizer, _ = checkpoint.load(s.init_from, s.device, "auto")
            prompt = tokenizer.encode(s.start)
        run(s, model, tokenizer, prompt)  # a mistake in an edited stage gets its traceback


if __name__ == "__main__":
    main()
