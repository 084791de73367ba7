"""An output file from which a run goes on where it stopped.

Each row begins with a `run` field, which names all that decides the rows, so that a command that
differs can be told in what. It has the seed, and then `name=value` for each fact:

    1337/num_samples=2 temperature=0.8 engine=fused model=… tokenizer=… prompts=40:…
"""

import dataclasses
import hashlib
import json
import os
import re
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, TextIO

import torch

from nanogpt_inference.batching.job import Job
from nanogpt_inference.batching.request import Request
from nanogpt_inference.common import device_of, dtype_of
from nanogpt_inference.engines import plain_code
from nanogpt_inference.fork import Fork
from nanogpt_inference.loading.devices import dtype_name
from nanogpt_inference.model import GPT
from nanogpt_inference.scoring.scoring import Scoring
from nanogpt_inference.terminal.command import notice

RUN = re.compile(r'\{"run": "(-?\d+/[^"]*)"')
ROW_START = '{"run": "'
NO_FLAG = {  # facts that are no flag's value
    "model": "another model, or another --dtype",
    "tokenizer": "another tokenizer",
    "code": "another model.py",
}


def _digest(*facts: Any) -> str:
    text = repr(facts).encode(errors="backslashreplace")
    return hashlib.blake2b(text, digest_size=5).hexdigest()


def weight_sums(model: GPT) -> list[int]:
    """A sum of each tensor's bits is exact, and reads gigabytes in a moment."""
    sums = []
    for weight in filter(torch.is_tensor, model.state_dict().values()):
        bits = torch.atleast_1d(weight.real).to(dtype_of(model)).contiguous().view(torch.int16)
        sums.append(int(bits.sum(-1, dtype=torch.int32).sum()))
    return sums


def model_digest(model: GPT) -> str:
    config = model.config
    return _digest(weight_sums(model), config.n_head, config.gelu, config.eps)


def random_numbers_of(engine: str, model: GPT) -> str:
    """The engine, as far as it decides the rows. On a CPU, fused draws as kv_cache does."""
    return "kv_cache" if engine == "fused" and device_of(model).type == "cpu" else engine


def _settings(request: Request) -> dict[str, Any]:
    """Those that are off are left out."""
    sampling = request.sampling
    settings = {
        "num_samples": request.num_samples,
        "max_new_tokens": request.max_new_tokens,
        "temperature": float(sampling.temperature),
        "top_k": sampling.top_k or None,
        "top_p": None if sampling.top_p in (None, 1) else float(sampling.top_p or 0),
        "stop": _digest(request.stops) if request.stops else None,
        "stop_at_eot": None if request.stop_at_eot else False,
        "stride": None if request.stride == 1 else request.stride,
        "repetition_penalty": None
        if request.repetition_penalty == 1
        else float(request.repetition_penalty),
        "logit_bias": _digest(request.logit_bias) if request.logit_bias else None,
        "logprobs": bool(request.logprobs) or None,
        "top_logprobs": request.top_logprobs or None,
    }
    facts = {name: value for name, value in settings.items() if value is not None}
    return facts | _other_facts(
        request, but=[*settings, "sampling", "seed", "batch_size", "window"]
    )


def _other_facts(settings: Any, but: Collection[str]) -> dict[str, Any]:
    """Each other field of this dataclass that is set. So a new setting needs no line here."""
    facts = {}
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        if field.name not in but and value != field.default:
            facts[field.name] = value if isinstance(value, int | float) else _digest(value)
    return facts


class Run:
    """What decides a job's rows. The batch size and the number of ranks do not."""

    def __init__(
        self, job: Job | Scoring, seed: int, copied: Mapping[int, Any], token_file: str | None
    ) -> None:
        """`copied` has the fields that go from each prompt's line to its rows."""
        model = job.gpt.net
        config = model.config
        if isinstance(job, Job):
            facts = _settings(job.request)
        else:
            options = job.options
            facts = {
                "score": True,
                "overlap": options.overlap,
                "top_logprobs": options.top_logprobs,
            }
            facts |= _other_facts(options, but=[*facts, "window"])
        if job.window < config.block_size:
            facts["window"] = job.window
        facts |= {
            "engine": random_numbers_of(job.gpt.engine, model),
            "dtype": dtype_name(model, job.gpt.options.dtype),
            "model": model_digest(model),
            "tokenizer": _digest(job.tokenizer.pieces, job.tokenizer.ends),
        }
        code = [plain_code.FOUND] * plain_code.IS_EDITED
        if isinstance(model, Fork):
            code += model.module.fork_code.digests
        if code:
            facts["code"] = _digest(*code)
        self.seed = seed
        self.facts = {name: str(value) for name, value in facts.items()}
        self.prompts = [_checksum(token_file)] if token_file else list(_prompts(job, copied))

    @property
    def name(self) -> str:
        pairs = [f"{name}={value}" for name, value in self.facts.items()]
        return f"{self.seed}/{' '.join(pairs)} prompts={self._first(len(self.prompts))}"

    def _first(self, n: int) -> str:
        return f"{n}:{_digest(self.prompts[:n])}"

    def difference(self, name: str) -> str | None:
        """What a run of that name had otherwise, if anything but fewer prompts at the end."""
        seed, _, pairs = name.partition("/")
        theirs = dict(pair.partition("=")[::2] for pair in pairs.split())
        prompts = theirs.pop("prompts", "")
        if not re.fullmatch(r"\d+:\w+", prompts):
            return "another model, other prompts or other settings"
        if ("score" in theirs) != ("score" in self.facts):
            return "another --score"
        if seed != str(self.seed):
            return f"another --seed, {seed}"
        for fact in self.facts | theirs:
            if theirs.get(fact) == self.facts.get(fact):
                continue
            if fact in NO_FLAG:
                return NO_FLAG[fact]
            readable = fact in theirs and not re.fullmatch("[0-9a-f]{10}", theirs[fact])
            return f"another --{fact}" + (f", {theirs[fact]}" if readable else "")
        count = int(prompts.partition(":")[0])
        if prompts != self._first(count):
            return (
                f"another list of {count:,} prompts (new ones can only follow), or another --keep"
            )
        return None


def _prompts(job: Job | Scoring, copied: Mapping[int, Any]) -> Iterator[str]:
    """A digest of each, with all that its line adds to it."""
    if isinstance(job, Job):
        for i, (prompt, ids) in enumerate(zip(job.prompts, job.tokens, strict=True)):
            own = (_settings(job.own[i]), job.own[i].seed) if i in job.own else None
            yield _digest(prompt, zlib.crc32(ids), own, copied.get(i))
    else:
        for group in job.groups(range(job.total)):
            requests = group.requests
            for i, ids in enumerate(group.texts()):
                texts = (requests.prompt[i], requests.continuation[i], requests.choice_index[i])
                yield _digest(texts, zlib.crc32(ids), copied.get(requests.prompt_index[i]))


def _checksum(path: str) -> str:
    checksum = 0
    with open(path, "rb") as file:
        while block := file.read(2**22):
            checksum = zlib.crc32(block, checksum)
        return f"{file.tell()} {checksum}"


def run_in(start: str) -> str | None:
    """The `run` of a row that begins so, as far as it was written."""
    found = re.match(r'\{"run": "(-?\d+/[^"]*)', start)
    return found[1] if found else None


def _is_torn_within_its_run(line: str) -> bool:
    return ROW_START.startswith(line) or bool(re.fullmatch(r'\{"run": "-?\d*(/[^"\n]*)?', line))


def stored_seed(path: str) -> int | None:
    if not Path(path).is_file():
        return None
    with open(path, encoding="ascii", errors="replace") as file:
        run = run_in(file.read(64))
    return int(run.partition("/")[0]) if run else None


def open_locked(path: str) -> TextIO:
    if Path(path).exists() and not Path(path).is_file():
        raise ValueError(f"--output must be a regular file, which {path} is not")
    try:
        file = open(path, "a+", encoding="ascii", errors="replace", newline="\n")
    except OSError as error:
        message = f"cannot write {path}: {error.strerror}; choose another --output"
        raise ValueError(message) from error
    if hasattr(os, "lockf"):
        try:
            file.seek(0)
            os.lockf(file.fileno(), os.F_TLOCK, 0)
        except (BlockingIOError, PermissionError) as error:
            message = f"another run is writing {path}: wait, or choose another --output"
            raise ValueError(message) from error
        except OSError as error:  # some network file systems have no locks
            notice(f"cannot lock {path} ({error.strerror}): do not start a second run on it")
    return file


def catch_up(
    file: TextIO,
    difference: Callable[[str], str | None],
    job: Job | Scoring,
    count: Callable[[dict[str, Any]], None],
) -> int:
    """Pass each finished row to `count`, and return how many there are.

    The rest is cut off and made again: a torn line, or rows that Ctrl-C saved after a gap.
    """
    accepted = set()
    done = 0
    kept_characters = 0
    number = 0
    file.seek(0)
    for number, line in enumerate(iter(file.readline, ""), start=1):
        place = f"{file.name} line {number}"
        if found := RUN.match(line):
            if found[1] not in accepted and (other := difference(found[1])):
                raise ValueError(f"{place} was made with {other}: choose another --output")
            accepted.add(found[1])
        elif not _is_torn_within_its_run(line):
            raise ValueError(f"{place} is from another program: choose another --output")
        if not line.endswith("\n"):
            break
        try:
            row = json.loads(line)
            where = row["prompt_index"], row.get("sample_index", row.get("choice_index", 0))
            if number == done + 1 and done < job.total and where == job.place_of(done):
                count(row)
                done += 1
                kept_characters += len(line)
        except (ValueError, LookupError, TypeError):
            raise ValueError(f"{place} is damaged: delete it, and run again") from None
    if number > done:
        notice(f"{file.name} has a gap at row {done + 1:,}: the rest is made again")
    file.truncate(kept_characters)
    file.seek(kept_characters)
    return done
