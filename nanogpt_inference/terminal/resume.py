"""Which run the rows of an output file belong to.

Each row begins with a `run` field, which names all that decides the rows, so that a command that
differs can be told in what. It has the seed, and then `name=value` for each fact:

    1337/num_samples=2 temperature=0.8 engine=fused model=… tokenizer=… prompts=40:…
"""

import dataclasses
import hashlib
import re
import zlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch

from nanogpt_inference.batching.job import Job
from nanogpt_inference.batching.request import Request
from nanogpt_inference.common import device_of, dtype_of
from nanogpt_inference.engines import plain_code
from nanogpt_inference.fork import Fork
from nanogpt_inference.loading.devices import dtype_name
from nanogpt_inference.model import GPT
from nanogpt_inference.scoring.scoring import Scoring
from nanogpt_inference.scoring.token_file import FileRequests, TokenFile

NO_FLAG = {  # facts that are no flag's value
    "model": "another model, or another --dtype",
    "tokenizer": "another tokenizer",
    "code": "another model.py",
}
MENDED = {  # defaults that have changed, so that the same command can differ in this fact
    fact: f", or by a release before 0.4.0, which {did}"
    for fact, did in {
        "stop": "took \\n for no newline",
        "delimiter": "took \\n for no newline",
        "model": "gave some checkpoints another GELU or eps",
        "tokenizer": "missed some models' end tokens",
        "prompts": "kept a prompt's last space, had no start token, and missed some headers",
    }.items()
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
        if field.name not in but and value not in (field.default, ""):
            facts[field.name] = value if isinstance(value, int | float) else _digest(value)
    return facts


class Run:
    """What decides a job's rows. The batch size and the number of ranks do not."""

    def __init__(self, job: Job | Scoring, seed: int, copied: Mapping[int, Any]) -> None:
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
        self.prompts = list(_prompts(job, copied))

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
                return NO_FLAG[fact] + MENDED.get(fact, "")
            readable = fact in theirs and not re.fullmatch("[0-9a-f]{10}", theirs[fact])
            return f"another --{fact}" + (f", {theirs[fact]}" if readable else MENDED.get(fact, ""))
        count = int(prompts.partition(":")[0])
        if prompts != self._first(count):
            others = f"another list of {count:,} prompts (new ones can only follow)"
            return f"{others}, or another --keep{MENDED['prompts']}"
        return None


def _prompts(job: Job | Scoring, copied: Mapping[int, Any]) -> Iterator[str]:
    """A digest of each, with all that its line adds to it."""
    if isinstance(job, Job):
        for i, (prompt, ids) in enumerate(zip(job.prompts, job.tokens, strict=True)):
            own = (_settings(job.own[i]), job.own[i].seed) if i in job.own else None
            yield _digest(prompt, zlib.crc32(ids), own, copied.get(i))
    elif isinstance(job.requests, FileRequests):
        yield _checksum(job.requests.file)
    else:
        pairs = job.requests.requests
        for number, (prompt, ending) in enumerate(job.requests.all_ids()):
            texts = pairs.prompt[number], pairs.continuation[number], pairs.choice_index[number]
            checksum = zlib.crc32(ending, zlib.crc32(prompt))
            yield _digest(texts, checksum, copied.get(pairs.prompt_index[number]))


def _checksum(tokens: TokenFile) -> str:
    """Releases before 0.4.0 scored any header but that of llm.c's files for GPT-2."""
    checksum = 0
    with open(tokens.path, "rb") as file:
        while block := file.read(2**22):
            checksum = zlib.crc32(block, checksum)
        file.seek(0)
        is_another_header = tokens.has_a_header and file.read(4) != (20240520).to_bytes(4, "little")
        return f"{file.seek(0, 2)} {checksum}" + " header" * is_another_header
