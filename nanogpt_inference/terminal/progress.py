"""The progress bar of a long call from Python."""

import sys
from collections.abc import Iterator
from typing import Any

from tqdm import tqdm

from nanogpt_inference.batching.job import Job
from nanogpt_inference.scoring.scoring import Scoring

DELAY = 2.0  # seconds before the bar appears


def batches_of(job: Job | Scoring, progress: bool) -> Iterator[list[Any]]:
    """All of the job's batches. With `progress`, a terminal shows a bar."""
    batches: Any = job.batches(range(job.total))
    on_a_terminal = hasattr(sys.stderr, "isatty") and sys.stderr.isatty()
    return _with_a_bar(job, batches) if progress and on_a_terminal else batches


def _with_a_bar(job: Job | Scoring, batches: Iterator[list[Any]]) -> Iterator[list[Any]]:
    unit = "sample" if isinstance(job, Job) else "score"
    with tqdm(total=job.total, unit=unit, delay=DELAY, leave=False, miniters=0) as bar:
        for batch in batches:
            bar.update(len(batch))
            yield batch
