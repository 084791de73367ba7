"""The progress bar of a long call from Python."""

import sys
from collections.abc import Iterator
from typing import Any

from tqdm import tqdm

from nanogpt_inference.batching.job import Job
from nanogpt_inference.scoring.scoring import Scoring

DELAY = 2.0  # seconds before the bar appears


def results_of(job: Job | Scoring, progress: bool) -> Iterator[Any]:
    """The job's samples or scores, in order. With `progress`, a terminal shows a bar."""
    on_a_terminal = sys.stderr is not None and sys.stderr.isatty()
    return _with_a_bar(job) if progress and on_a_terminal else iter(job)


def _with_a_bar(job: Job | Scoring) -> Iterator[Any]:
    unit = "sample" if isinstance(job, Job) else "score"
    with tqdm(total=job.total, unit=unit, delay=DELAY, leave=False, miniters=0) as bar:
        # The bar's clock goes on while no sample ends.
        for batch in job.batches(range(job.total), watch=lambda _: bar.update(0)):
            bar.update(len(batch))
            yield from batch
