"""Every tile choice, in one table, so that nothing is tuned at run time.

Tuned on an NVIDIA H100 80GB HBM3 with Triton 3.6, by timing whole decode steps of the four GPT-2
sizes at several positions. `plan` and `fitted` fit a row of the table to another width or card.
"""

from functools import cache as memoize
from typing import Any, NamedTuple

import torch
from triton import cdiv

NARROW = 1024  # up to this n_embd a step waits on the chain of kernels; above it, on memory
SKINNY = 2048  # up to this n_embd, `_skinny` has the registers for its weights
SHORT = 256  # slots: in a cache of up to this many, attention takes other tiles


class Overlap(NamedTuple):
    """What a kernel does for the ones after it."""

    early: bool = False  # see `wait`
    # MB of the next weights to prefetch: a few fill a pause, and more hold up real loads.
    before: float = 0
    after: float = 0  # the same, but behind the kernel's own input


PLAIN, EARLY = Overlap(), Overlap(early=True)


class Tile(NamedTuple):
    """How a matmul runs."""

    kernel: str
    BM: int = 1
    BN: int = 64
    BK: int = 128
    warps: int = 4
    parts: int = 1  # programs that share a tile's sum, where tiles are too few to fill the chip
    stages: int = 1  # tiles of K on their way from memory
    overlap: Overlap = PLAIN

    @property
    def registers(self) -> int | None:
        """For `_skinny`. Without it, the assembler saves registers and loads x bit by bit."""
        return min(255, 2048 // self.warps) if self.BM > 8 else None


class Plan(NamedTuple):
    qkv: Tile
    projection: Tile
    mlp_in: Tile
    mlp_out: Tile
    head: Tile
    attention: Overlap = EARLY
    ln_1: Overlap = EARLY
    ln_2: Overlap = EARLY
    folded: bool = False  # the norms and the residual sums run within the matmuls


def _gemv(BN: int, warps: int, **overlap: Any) -> Tile:
    # Eight weights a thread.
    return Tile("gemv", 1, BN, 256 * warps, warps, overlap=Overlap(**overlap))


def _skinny(BM: int, BN: int, warps: int, parts: int = 1, **overlap: Any) -> Tile:
    return Tile("skinny_gemm", BM, BN, 32 * warps, warps, parts, overlap=Overlap(**overlap))


def _matmul(BM: int, BK: int, stages: int, parts: int = 1, **overlap: Any) -> Tile:
    return Tile("matmul", BM, 64, BK, 4, parts, stages, Overlap(**overlap))


CUBLAS, HALVES = Tile("cublas"), Tile("cublas", parts=2)
ALL_CUBLAS = Plan(CUBLAS, CUBLAS, CUBLAS, CUBLAS, CUBLAS)
HEAD = Tile("matmul", BM=128, BN=256, BK=64, warps=8, stages=3)  # in head.py, and for CUBLAS
# fmt: off
GPT2 = {  # by the most rows
    1: Plan(
        _gemv(4, 1, early=True), _gemv(4, 1, before=2.5),
        _gemv(4, 1, early=True), _gemv(2, 4, after=1.2),
        _gemv(4, 2), Overlap(before=1.2), folded=True),
    8: Plan(
        _skinny(8, 32, 8, early=True), _skinny(8, 16, 4, early=True, before=1.2),
        _skinny(8, 32, 8, early=True, before=1.2), _skinny(8, 16, 8, before=4),
        _skinny(8, 16, 4), PLAIN, folded=True),
    16: Plan(
        _skinny(8, 64, 8, early=True, after=4), _skinny(16, 16, 4, early=True, before=1.2),
        _skinny(8, 64, 8), _skinny(8, 16, 8, early=True, after=2.5),
        _skinny(16, 16, 4), folded=True),
    32: Plan(
        _skinny(32, 32, 8, early=True), _skinny(16, 64, 4, 4, early=True, after=5),
        _skinny(32, 32, 8), _skinny(16, 32, 4, 4),
        _matmul(32, 128, 4), EARLY, Overlap(before=5), PLAIN),
    64: Plan(
        _matmul(32, 128, 7, early=True), _skinny(32, 16, 4, 2, after=4),
        _matmul(32, 128, 6, early=True, before=4), _matmul(32, 128, 5, 5, before=4),
        _matmul(64, 64, 4), EARLY, PLAIN),
    128: Plan(
        _matmul(32, 64, 8, before=5), _matmul(32, 128, 5, 2, before=2.5),
        _matmul(64, 64, 6, before=4), _matmul(64, 64, 8, 5, before=8),
        HEAD._replace(BN=128), PLAIN, Overlap(early=True, before=2.5), Overlap(before=5)),
    256: Plan(
        _matmul(128, 128, 4, before=5), _matmul(64, 128, 4, 2),
        CUBLAS, _matmul(128, 128, 4, 5, early=True, after=4),
        CUBLAS, EARLY, PLAIN, Overlap(early=True, before=4)),
    512: Plan(
        CUBLAS, _matmul(128, 64, 6, 2, after=5),
        CUBLAS, HALVES,
        CUBLAS, EARLY, Overlap(before=4), Overlap(early=True, before=5)),
}
GPT2_MEDIUM = GPT2 | {
    32: Plan(
        _skinny(32, 32, 8), _skinny(16, 64, 4, 3, early=True, after=5),
        _skinny(32, 32, 8, before=2.5), _matmul(32, 128, 5, 6, before=2.5),
        _matmul(32, 128, 4), EARLY, PLAIN),
    128: GPT2[128]._replace(
        qkv=_matmul(64, 128, 5, before=5), projection=_matmul(32, 128, 5, 2),
        mlp_in=_matmul(64, 64, 8, before=4)),
}
GPT2_XL = {
    1: Plan(
        _gemv(8, 4, after=2.5), _gemv(2, 1, early=True, before=5),
        _gemv(8, 4, early=True, after=5), _gemv(4, 8, before=2.5),
        _gemv(4, 2), Overlap(early=True, before=2.5), folded=True),
    8: Plan(
        _skinny(8, 16, 4, early=True, after=2.5), _skinny(8, 32, 8, early=True, after=2.5),
        _skinny(8, 16, 4, early=True, after=5), _skinny(8, 64, 4, 10, early=True, after=5),
        _skinny(8, 16, 4), EARLY, Overlap(before=8), Overlap(before=5)),
    16: Plan(
        _matmul(16, 128, 7, early=True, after=12), _matmul(16, 128, 7, 5, early=True, before=2.5),
        _matmul(16, 128, 7, after=5), _matmul(16, 128, 7, 6, after=5),
        _matmul(16, 128, 4), Overlap(early=True, after=5), PLAIN, Overlap(before=12)),
    32: Plan(
        _matmul(32, 128, 5, early=True, after=2.5), _matmul(32, 128, 5, 5, before=2.5),
        _matmul(32, 128, 5, early=True, after=5), _matmul(32, 128, 5, 6, after=5),
        _matmul(32, 128, 8), EARLY, PLAIN, Overlap(before=12)),
    64: Plan(
        _matmul(64, 128, 5, early=True, after=12), _matmul(64, 128, 5, 5, after=2.5),
        _matmul(64, 128, 5, early=True, after=8), _matmul(64, 128, 5, 6, after=5),
        _matmul(64, 128, 3), PLAIN, EARLY, Overlap(early=True, before=8)),
    128: Plan(
        CUBLAS, _matmul(64, 64, 8, 2, before=4),
        _matmul(128, 64, 8, after=8), _matmul(128, 64, 8, 5, early=True, after=8),
        _matmul(128, 64, 4)),
    512: Plan(
        CUBLAS, CUBLAS,
        CUBLAS, HALVES,
        CUBLAS),
}
GPT2_LARGE = GPT2_XL | {
    1: Plan(
        _gemv(8, 2, early=True, after=2.5), _gemv(2, 1, early=True),
        _gemv(8, 2, early=True), _gemv(2, 2, early=True),
        _gemv(4, 4), Overlap(early=True, before=5), folded=True),
    8: Plan(
        _skinny(8, 32, 8, early=True, after=2.5), _skinny(8, 16, 4, early=True),
        _skinny(8, 32, 8, early=True, after=5), _skinny(8, 16, 16, early=True),
        _skinny(8, 16, 8), folded=True),
    64: Plan(
        _matmul(32, 128, 5, early=True, after=12), _matmul(64, 128, 5, 5),
        _matmul(64, 64, 8, early=True, after=8), _matmul(64, 128, 5, 6, after=5),
        _matmul(64, 128, 3), EARLY, EARLY, Overlap(before=5)),
}
PLANS = {768: GPT2, NARROW: GPT2_MEDIUM, 1280: GPT2_LARGE, 1e9: GPT2_XL}  # by the most width
# With more rows than these, widening the codes takes longer than reading float16 weights.
GPT2_INT8 = {
    1: Plan(
        _gemv(4, 1, early=True, after=12), _gemv(4, 4, after=1.2),
        _gemv(8, 4, early=True), _gemv(2, 4, early=True, before=2.5),
        _gemv(8, 1), PLAIN, folded=True),
    8: Plan(
        _skinny(8, 32, 8, early=True, before=5), _skinny(8, 16, 4, early=True, before=8),
        _skinny(8, 32, 8), _skinny(8, 16, 16, after=5),
        _skinny(8, 16, 2), PLAIN, folded=True),
    16: Plan(
        _skinny(16, 32, 8, early=True, before=8), _skinny(8, 32, 8, early=True, after=2.5),
        _skinny(16, 64, 8), _skinny(8, 16, 8, after=5),
        _skinny(16, 16, 4), PLAIN, folded=True),
    32: Plan(
        _skinny(16, 32, 8, early=True), _skinny(16, 64, 4, 4, early=True, after=2.5),
        _skinny(32, 32, 8, early=True, after=12), _skinny(32, 16, 2, 6, before=5),
        _matmul(32, 128, 3), PLAIN, Overlap(before=5), PLAIN),
}
GPT2_XL_INT8 = {
    1: Plan(
        _gemv(8, 4, early=True, after=8), _gemv(4, 8, early=True, before=2.5),
        _gemv(16, 4, early=True, after=8), _gemv(4, 2, early=True, after=5),
        _gemv(4, 1), Overlap(early=True, before=12), folded=True),
    8: Plan(
        _skinny(8, 16, 4), _skinny(8, 32, 4, early=True, before=1.2),
        _skinny(8, 32, 4, after=2.5), _skinny(8, 64, 8, 10, early=True),
        _skinny(8, 16, 8), EARLY, Overlap(before=12), Overlap(before=12)),
    16: Plan(
        _skinny(16, 16, 4), _skinny(16, 32, 16, early=True, after=12),
        _skinny(16, 16, 4, early=True, after=5), _skinny(16, 64, 8, 5, early=True),
        _skinny(16, 16, 4), PLAIN, Overlap(early=True, before=8), Overlap(early=True, before=12)),
}
GPT2_LARGE_INT8 = GPT2_XL_INT8 | {
    1: Plan(
        _gemv(4, 1, early=True, before=2.5), _gemv(2, 2, early=True, before=2.5),
        _gemv(8, 1, early=True), _gemv(2, 2, early=True),
        _gemv(4, 2), Overlap(before=2.5), folded=True),
    8: Plan(
        _skinny(8, 32, 8), _skinny(8, 32, 8, early=True, before=2.5),
        _skinny(8, 32, 4, early=True, after=12), _skinny(8, 16, 16, after=5),
        _skinny(8, 16, 2), folded=True),
}
INT8_PLANS = {NARROW: GPT2_INT8, 1280: GPT2_LARGE_INT8, SKINNY: GPT2_XL_INT8}
# Few heads get large programs, which finish in one round. More get the largest that run at once.
# (long cache, the most heads a multiprocessor): (slots that a lane takes in a round, warps)
DECODE_ATTENTION = {
    (False, 1.2): (4, 8), (False, 2): (2, 8), (False, 4): (4, 4), (False, 10): (4, 2),
    (False, 12): (8, 1), (False, 16): (4, 2), (False, 64): (2, 4),
    (False, 1e9): (2, 1),  # tuned on an H200
    (True, 1.5): (4, 8), (True, 1e9): (4, 4),
}
INT8_ATTENTION = {
    (False, 2): (4, 8), (False, 4): (8, 2), (False, 16): (8, 1), (False, 1e9): (2, 1),
    (True, 0.3): (4, 4), (True, 1.5): (8, 8), (True, 4): (8, 4), (True, 16): (8, 2),
    (True, 48): (4, 4), (True, 1e9): (4, 1),
}
# fmt: on
# By the most width of a 16-bit head, and lastly for any other: (tokens, warps, stages, registers)
PACKED_ATTENTION = {64: (64, 4, 2, 128), 128: (64, 4, 3, None), 1e9: (16, 8, 1, None)}
PREFIX_ATTENTION = {128: (16, 64, 4, 3), 1e9: (64, 64, 4, 3)}  # by the most tokens
NORM_WARPS = {512: 8, 1e9: 4}  # by the most rows
MAXIMA = 512  # groups of logits for one program of the sampler's first pass
LOGPROBS = (32, 256, 8)  # groups of ids, the ids that each adds in a round, and warps
JOIN = 16  # tokens for one program of head.py's second kernel
SAMPLER: dict[str, Any] = {"num_warps": 4, "maxnreg": 128}  # so that 512 rows run at once


class Hardware(NamedTuple):
    sms: int  # multiprocessors: how many programs fill the chip
    shared_bytes: int  # for one program
    pdl: bool  # programmatic dependent launch


@memoize
def hardware(device: torch.device) -> Hardware:
    if device.type != "cuda":  # Triton's interpreter
        return Hardware(16, 2**17, False)
    gpu: Any = torch.cuda.get_device_properties(device)
    return Hardware(gpu.multi_processor_count, gpu.shared_memory_per_block_optin, gpu.major >= 9)


def plan(rows: int, width: int, half: bool, vectors: bool = True) -> Plan:
    """For this many rows of a model whose MLP is at most 4 * width wide."""
    plans = next(plans for most, plans in PLANS.items() if width <= most)
    # `_gemv` reads the weights for each row.
    if vectors and rows <= (1 if half else max(1, 2048 // width)):
        return plans[1]
    rows = max(rows, 2 if width <= SKINNY else 16)
    return next((found for most, found in plans.items() if half and rows <= most), ALL_CUBLAS)


def int8_plan(rows: int, width: int) -> Plan | None:
    """None if float16 weights are faster for so many rows."""
    plans = next((plans for most, plans in INT8_PLANS.items() if width <= most), {})
    return next((found for most, found in plans.items() if rows <= most), None)


def fitted(tile: Tile, M: int, N: int, K: int, gpu: Hardware) -> Tile:
    """The tile, within what this matmul and card can take."""
    if tile.kernel == "cublas":
        return tile if K % (8 * tile.parts) == 0 else CUBLAS
    if tile.kernel == "matmul":
        parts = max(1, min(tile.parts, gpu.sms // (cdiv(M, tile.BM) * cdiv(N, tile.BN))))
        room = gpu.shared_bytes // ((tile.BM + tile.BN) * tile.BK * 2)
        return tile._replace(parts=parts, stages=min(tile.stages, room))
    # The others hold their weights and x in registers: two values in each, and 32 threads a warp.
    while (tile.BN + tile.BM) * cdiv(K, tile.parts) > 64 * 200 * tile.warps and tile.warps < 16:
        tile = tile._replace(warps=2 * tile.warps, BK=2 * tile.BK)
    return tile


def decode_attention(
    heads: int, slots: int, gpu: Hardware, int8: bool = False
) -> tuple[int, int, int]:
    """Slots a lane takes in a round, warps, and how many programs may share a head."""
    for (long, most), tile in (INT8_ATTENTION if int8 else DECODE_ATTENTION).items():
        if long == (slots > SHORT) and heads <= most * gpu.sms:
            R, warps = tile
            break
    return R, warps, splits(heads, 8 if slots > SHORT else 1, gpu)


def packed_attention(width: int, half: bool) -> tuple[int, int, int, int | None]:
    return next(tile for most, tile in PACKED_ATTENTION.items() if (width if half else 1e9) <= most)


def prefix_attention(tokens: int, fast: bool) -> tuple[int, int, int, int]:
    """Tokens, slots, warps and stages. `fast` heads are 16-bit and up to 128 wide."""
    if not fast:
        return 16, 16, 8, 1
    return next(tile for most, tile in PREFIX_ATTENTION.items() if tokens <= most)


def splits(programs: int, most: int, gpu: Hardware) -> int:
    """Into how many parts, a power of two, each program can split before they overfill the chip."""
    parts = min(most, 8)
    while parts > 1 and parts * programs > gpu.sms:
        parts //= 2
    return parts


def norm_warps(rows: int) -> int:
    return next(warps for most, warps in NORM_WARPS.items() if rows <= most)
