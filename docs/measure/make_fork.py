"""Write a fork of gpt2's size, with random weights: python docs/measure/make_fork.py FOLDER"""

import runpy
import shutil
import sys
from dataclasses import asdict
from pathlib import Path

import torch

SOURCE = Path(__file__).resolve().parents[2] / "tests/forks/a_fork.py"
EDITS = ("no wpe", "rotary", "rms", "qk norm", "relu2", "untied")

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    (folder / "out").mkdir(parents=True)
    shutil.copy(SOURCE, folder / "model.py")
    fork = runpy.run_path(str(SOURCE))
    config = fork["GPTConfig"](1024, 50304, n_layer=12, n_head=12, n_embd=768, edits=EDITS)
    torch.manual_seed(0)
    saved = {"model": fork["GPT"](config).state_dict(), "model_args": asdict(config)}
    torch.save(saved, folder / "out/ckpt.pt")
