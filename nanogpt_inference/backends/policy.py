"""The sizes and intervals that suit a back end. They decide speed and memory, and no result."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from nanogpt_inference.common import round_up

PREFILL_TOKENS = 16384  # in one call of `extend`, which bounds the memory for activations
# In one call of `score`, whose kernels take the host milliseconds to launch. So many tokens give
# each of an H100's 132 multiprocessors an equal share of every matmul.
SCORING_TOKENS = 132 * 384
GRAPH_SIZES = (1, 8, 32, 64, 128, 256, 512, 768, 1024, 2048, 4096, 8192)
SMALL_BATCH = 16  # rows: shrinking so few would not win back the time for another graph


class Policy(NamedTuple):
    batch_size: int  # by default; more rows add memory, but little throughput
    slot_multiple: int  # a cache's length is rounded up to this, so that the next job can keep it
    first_group: int  # characters that scoring tokenises before its first pass
    pass_bytes: int  # the most for the activations or logits of one call of `score`
    prefix_bytes: int  # the most for prefixes that no row needs at the moment
    flops: float  # a second, roughly
    least_saving: float = math.inf  # tokens that a job must save for its prefixes to be cached
    prefix_flops: float = 0  # that the device does while the host looks after one prefix
    has_graphs: bool = False  # each shape of a step costs a capture
    fuses_head: bool = False  # `score` writes no logits, unless top tokens are wanted
    batch_sizes: Sequence[int] | None = None  # to which a batch may shrink; None for any
    cache_widths: Sequence[int] = ()  # that `decode` wants to see; none to follow the longest row
    steps_between_reads: Callable[[int], int] = lambda live_rows: 1
    reads_late: bool = False  # steps are only queued, so the host can work while they run
    most_added: float = 32  # tokens; `extend` would add more to a row slower than it starts afresh
    sorts_rows: bool = False  # `decode` needs `Rows.order`
    reads_row_settings: bool = False  # `sample` needs no `Rows.samplings`, so one graph serves all

    def batch_size_for(self, live: int, most: int) -> int:
        """How many rows a step should run, when `live` of them have work."""
        if self.batch_sizes is None:
            return live
        if most <= SMALL_BATCH:
            return most
        return min(size for size in (*self.batch_sizes, most) if size >= live)

    def width_for(self, longest: int, longest_in_job: int) -> int:
        """How many slots of each row a decode step is shown."""
        if self.cache_widths:
            wide_enough = (width for width in self.cache_widths if width >= longest_in_job)
            return next(wide_enough, self.cache_widths[-1])
        if self.has_graphs:
            return max(64, 2 ** (longest - 1).bit_length())
        return round_up(longest, 8)  # on which attention is fastest

    def slots_for(self, tokens: int, block_size: int) -> int:
        return min(round_up(tokens, self.slot_multiple), block_size)

    def with_one_shape(self, block_size: int) -> "Policy":
        """For a step that is compiled for its shape."""
        return self._replace(batch_sizes=(), cache_widths=(block_size,))

    def with_graphs(self) -> "Policy":
        return self._replace(
            batch_sizes=GRAPH_SIZES,  # each costs a capture
            has_graphs=True,
            steps_between_reads=lambda rows: 4 if rows > 128 else 16,  # of many, one ends soon
            reads_late=True,
        )


GPU_POLICY = Policy(
    batch_size=1024,
    slot_multiple=64,
    first_group=2**18,
    pass_bytes=2**31,
    prefix_bytes=2**33,
    flops=1e14,
    prefix_flops=1e11,
)
CPU_POLICY = Policy(
    batch_size=64,
    slot_multiple=8,
    first_group=2**23,
    pass_bytes=2**28,
    prefix_bytes=2**30,
    flops=1e11,
)
