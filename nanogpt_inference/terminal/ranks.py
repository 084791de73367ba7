"""Share a job among the processes that torchrun starts. Alone, a process is rank 0 of 1."""

import math
import os
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from itertools import chain
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from nanogpt_inference.terminal import command

T = TypeVar("T")
REFUSALS = (*command.REFUSALS, torch.OutOfMemoryError)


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
        refusal: BaseException | None = None
        try:
            yield
        except REFUSALS as error:
            refusal = error
        except GeneratorExit:  # rank 0 could not write what the block gave it
            self.gather(BrokenPipeError())
            raise
        for reason in filter(None, self.gather(refusal)):
            raise reason if self.rank == 0 else SystemExit(0)

    def batches(
        self, job: Any, numbers: Sequence[int], check: Callable[[], None]
    ) -> Generator[list[Any], None, None]:
        """The results of a `Job` or `Scoring` with these numbers: all of them, on every rank.

        `check` is called between chunks, and may raise KeyboardInterrupt. A last batch then has the
        samples that had ended out of turn.
        """
        if self.size > 1:
            yield from self._shared_batches(job, numbers, check)
            return
        try:
            for batch in job.batches(numbers):
                yield batch
                check()
        except KeyboardInterrupt:
            yield _ended_out_of_turn(job)
            raise

    def _shared_batches(
        self, job: Any, numbers: Sequence[int], check: Callable[[], None]
    ) -> Iterator[list]:
        # The ranks meet after each block, so that the output can be written in order. By then a
        # rank has begun its next blocks, and keeps what has ended in `made`.
        blocks = self._my_blocks(job, numbers)
        batches = job.batches(chain.from_iterable(blocks))
        made: list[Any] = []
        for block in blocks:
            failure: BaseException | None = None
            try:
                while len(made) < len(block):
                    made += next(batches)
                    check()
            except (*REFUSALS, KeyboardInterrupt) as error:
                failure = error
            results = self.gather((made[: len(block)], failure))
            del made[: len(block)]

            interrupts = [error for _, error in results if isinstance(error, KeyboardInterrupt)]
            if interrupts:  # save every sample that has ended, on any rank
                ahead = self.gather(made + _ended_out_of_turn(job))
                ended = chain(*(samples for samples, _ in results), *ahead)
                yield sorted(ended, key=lambda sample: sample.place)
                raise interrupts[0]
            with self.together():
                for samples, failure in results:
                    yield samples
                    if failure:
                        raise failure

    def _my_blocks(self, job: Any, numbers: Sequence[int]) -> list[Sequence[int]]:
        """The job's numbers are dealt out in blocks, each the size of the smallest rank's batch."""
        even_share = math.ceil(len(numbers) / self.size)
        size = max(1, min(*self.gather(job.batch_size), even_share))
        job.batch_size = size
        deals = range(0, len(numbers), size * self.size)
        starts = [deal + self.rank * size for deal in deals]
        return [numbers[start : start + size] for start in starts]


def _ended_out_of_turn(job: Any) -> list[Any]:
    return [sample for sample in job.running if sample.finish_reason]
