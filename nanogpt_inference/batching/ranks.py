"""Share a job among the processes that torchrun starts. Alone, a process is rank 0 of 1."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from nanogpt_inference.batching.job import Job
from nanogpt_inference.terminal.output import Output

T = TypeVar("T")


class Ranks:
    def __init__(self) -> None:
        self.size = int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1
        self.rank = int(os.environ["RANK"]) if self.size > 1 else 0
        self.local_rank = int(os.environ.get("LOCAL_RANK", 0))

    def __enter__(self) -> "Ranks":
        if self.size > 1:
            # Only finished text travels, so gloo serves GPUs too. Some versions print a greeting
            # to standard output, which is for samples: send that to standard error.
            stdout = os.dup(1)
            os.dup2(2, 1)
            dist.init_process_group("gloo", timeout=timedelta(days=1))  # a batch may take long
            os.dup2(stdout, 1)
            os.close(stdout)
        return self

    def __exit__(self, *_: object) -> None:
        if self.size > 1:
            dist.destroy_process_group()

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    @contextmanager
    def together(self) -> Iterator[None]:
        """If any rank refuses within the block, all stop there, and rank 0 says why."""
        refusal = None
        try:
            yield
        except (ValueError, OSError, FloatingPointError, torch.OutOfMemoryError) as error:
            refusal = error
        for reason in filter(None, self.gather(refusal)):
            raise reason if self.rank == 0 else SystemExit(0)

    def run(self, job: Job, output: Output | None) -> None:
        """In each round every rank runs one batch, and the rank with the output writes them in order."""
        job.batch_size = min(*self.gather(job.batch_size), -(-job.total // self.size))
        for start in range(0, job.total, job.batch_size * self.size):
            with self.together():
                mine = job.run(start + self.rank * job.batch_size, output.watch if output else None)
            batches = self.gather(mine)
            with self.together():
                if output:
                    output.write([sample for batch in batches for sample in batch])
