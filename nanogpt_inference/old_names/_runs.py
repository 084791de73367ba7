"""The `run` field as 0.2.0 wrote it, so that the files that it began can go on."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from nanogpt_inference.batching.job import Job
from nanogpt_inference.batching.request import Request
from nanogpt_inference.model import GPT
from nanogpt_inference.scoring.options import ScoringOptions
from nanogpt_inference.scoring.scoring import Scoring
from nanogpt_inference.scoring.token_file import FileRequests
from nanogpt_inference.terminal.resume import random_numbers_of, weight_sums

NEW_FIELDS = ("stop", "stop_logprob")  # that its rows do not have
REQUEST_FIELDS = (
    "num_samples max_new_tokens sampling stop stop_at_eot stride batch_size seed "
    "repetition_penalty logprobs"
).split()


def goes_on(
    stored: str, job: Job | Scoring, seed: int, engine: str, ids: Mapping[int, Any]
) -> bool:
    """Is this the `run` that 0.2.0 would have given the job?"""
    if not re.fullmatch(r"-?\d+/[0-9a-f]{16}", stored):
        return False
    if job.window < job.decoder.model.config.block_size:
        return False
    if isinstance(job, Job):
        known = {name: getattr(job.request, name) for name in REQUEST_FIELDS}
        has_new_settings = job.request != Request(**known, window=job.request.window)
    else:
        plain = ScoringOptions(job.window, overlap=job.window - job.window // 2)
        has_new_settings = job.options != plain or isinstance(job.requests, FileRequests)
    facts = _facts(job, random_numbers_of(engine, job.decoder.model), dict(ids))
    return not has_new_settings and stored == run_name(seed, job.decoder.model, facts)


def run_name(seed: int, model: GPT, facts: Iterable[Any]) -> str:
    digest = hashlib.blake2b(digest_size=8)
    config = model.config
    for fact in (weight_sums(model), config.n_head, config.gelu, config.eps, *facts):
        digest.update(repr(fact).encode(errors="backslashreplace"))
    return f"{seed}/{digest.hexdigest()}"


def _facts(job: Job | Scoring, engine: str, ids: dict[int, Any]) -> Iterator[Any]:
    yield engine
    yield ids
    if isinstance(job, Scoring):
        groups = list(job.groups(range(job.total)))
        yield from (prompt for group in groups for prompt in group.requests.prompt)
        yield from (ids.tolist() for group in groups for ids in group.texts())
        yield [ending for group in groups for ending in group.requests.continuation]
        return
    yield from job.prompts
    yield from job.ids
    yield job.tokenizer.ends, list(job.own)
    for r in (job.request, *job.own.values()):
        sampling = float(r.sampling.temperature), r.sampling.top_k or 0, r.sampling.limits(1)[1]
        stopping = r.stops, r.stop_at_eot, r.stride, r.seed
        yield (
            r.num_samples,
            r.max_new_tokens,
            sampling,
            *stopping,
            float(r.repetition_penalty),
            r.logprobs,
        )
