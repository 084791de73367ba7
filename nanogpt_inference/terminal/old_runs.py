"""The `run` field as releases before 0.4.0 wrote it, so that the files that they began can go on.

They named a model by its weights as they held them: centred, padded on a GPU, and with int8 rounded
in place. And 0.2.0 had one digest for all facts.
"""

import hashlib
import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.nn import functional as F

from nanogpt_inference.backends.quantization import codes_and_scales, column_scales
from nanogpt_inference.batching.job import Job
from nanogpt_inference.batching.request import Request
from nanogpt_inference.common import device_of, dtype_of
from nanogpt_inference.loading import checkpoint, half
from nanogpt_inference.model import GPT
from nanogpt_inference.scoring.options import ScoringOptions
from nanogpt_inference.scoring.scoring import Scoring
from nanogpt_inference.scoring.token_file import FileRequests
from nanogpt_inference.terminal.output import Output
from nanogpt_inference.terminal.resume import Run, model_digest, weight_sums

NEW_FIELDS = ("stop", "stop_logprob")  # that 0.2.0's rows do not have
REQUEST_FIELDS = (
    "num_samples max_new_tokens sampling stop stop_at_eot stride batch_size seed "
    "repetition_penalty logprobs"
).split()


def go_on(
    stored: str, run: Run, output: Output, source: checkpoint.Source, tokenizer: str | None
) -> None:
    """If an earlier release would have given our run the `stored` name, go on as it would."""
    if "code" in run.facts or f" model={run.facts['model']} " in stored:
        return
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # loading has given its notices once
        model = checkpoint.load(source, "cpu", "float32", tokenizer, code="").model
    _hold_as_they_did(model, output.job.gpt)
    if f" model={model_digest(model)} " in stored:
        run.facts["model"] = model_digest(model)
    elif re.fullmatch(r"-?\d+/[0-9a-f]{16}", stored) and stored == _name_in_0_2(run, output, model):
        output.run = stored
        output.left_out = NEW_FIELDS


@torch.no_grad()
def _hold_as_they_did(model: GPT, gpt: Any) -> None:
    """From the stored weights in float32, on the CPU."""
    wte, wpe = model.transformer.wte.weight, model.transformer.wpe.weight
    mean = wte[: model.config.n_tokens].mean(0)
    wte -= mean
    wpe += mean
    device = device_of(gpt.net)
    if device.type == "cuda":
        wte.data = F.pad(wte.data, (0, 0, 0, -len(wte) % 64))
    model.to(device, dtype_of(gpt.net))
    if gpt.options.dtype in ("auto", "int8") and not gpt.options.compile:
        half.use_half_weights(model)
    for layer in half.matrices(model) if gpt.options.dtype == "int8" else ():
        weight = layer.weight.float()
        columns = column_scales(weight) if layer is model.lm_head else 1
        codes, scales = codes_and_scales(weight / columns)
        layer.weight.copy_(codes * scales * columns)


def _name_in_0_2(run: Run, output: Output, model: GPT) -> str | None:
    """None if the job has settings that 0.2.0 lacked."""
    job, config = output.job, model.config
    if isinstance(job, Job):
        known = {name: getattr(job.request, name) for name in REQUEST_FIELDS}
        has_new_settings = job.request != Request(**known, window=job.request.window)
    else:
        plain = ScoringOptions(job.window, overlap=job.window - job.window // 2)
        has_new_settings = replace(
            job.options, delimiter=job.options.delimiter or None
        ) != plain or isinstance(job.requests, FileRequests)
    keeps_fields = any(fields.keys() != {"id"} for fields in output.copied.values())
    if has_new_settings or keeps_fields or job.window < config.block_size:
        return None
    ids = {index: fields["id"] for index, fields in output.copied.items()}
    facts = _facts(job, run.facts["engine"], ids)
    digest = hashlib.blake2b(digest_size=8)
    for fact in (weight_sums(model), config.n_head, config.gelu, config.eps, *facts):
        digest.update(repr(fact).encode(errors="backslashreplace"))
    return f"{run.seed}/{digest.hexdigest()}"


def _facts(job: Job | Scoring, engine: str, ids: Mapping[int, Any]) -> Iterator[Any]:
    yield engine
    yield ids
    if isinstance(job, Scoring):
        requests: Any = job.requests
        yield from requests.requests.prompt
        yield from ((prompt + ending).tolist() for prompt, ending in requests.all_ids())
        yield requests.requests.continuation
        return
    yield from job.prompts
    yield from (tokens.tolist() for tokens in job.tokens)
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
