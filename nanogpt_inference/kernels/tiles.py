"""Every tile choice, in one table, so that nothing is tuned at run time.

Tuned on an NVIDIA H100 80GB HBM3 with Triton 3.6, by timing whole decode steps of gpt2 (narrow) and
gpt2-xl (wide). `plan` fits a row of the table to another width or card.
"""

from functools import cache as memoize
from typing import Any, NamedTuple

import torch
from triton import cdiv

NARROW = 1024  # up to this n_embd a step waits on the chain of kernels; above it, on memory
SHORT = 256  # slots: in a cache of up to this many, attention takes small tiles


class Tile(NamedTuple):
    """How a product runs. With BM 0 it goes to cuBLAS, with BM 1 to `_matvec`, and else to `_matmul`."""

    BM: int = 0
    BN: int = 64
    BK: int = 128
    stages: int = 1  # tiles of K on their way from memory
    parts: int = 1  # programs that share a tile's sum: a projection alone has too few tiles to fill the chip
    held: int = 0  # tiles of the weights that are loaded before the kernel waits
    warps: int = 4
    early: bool = False  # see `wait`
    ahead: float = 0  # MB of the next weights to prefetch: a few fill a pause, and more hold up real loads


class Plan(NamedTuple):
    qkv: Tile
    projection: Tile
    mlp_in: Tile
    mlp_out: Tile
    head: Tile
    attention_ahead: float = 0  # MB of mlp_in


def _vector(BN: int, warps: int, **more: Any) -> Tile:
    return Tile(1, BN, 256 * warps, warps=warps, **more)  # one 16-byte load a thread


CUBLAS, HALVES = Tile(), Tile(parts=2)
ALL_CUBLAS = Plan(CUBLAS, CUBLAS, CUBLAS, CUBLAS, CUBLAS)
PRODUCTS = {  # (wide, the most rows): the plan
    (False, 1): Plan(
        _vector(4, 1, early=True), _vector(4, 1, ahead=2.5),
        _vector(4, 1, early=True), _vector(2, 4, ahead=2.5), _vector(4, 1)),
    (False, 8): Plan(
        Tile(8, BK=256, held=3, early=True, ahead=1.2), Tile(16, parts=6, held=1, early=True, ahead=4.7),
        Tile(16, stages=7, ahead=4), Tile(16, stages=7, parts=6, early=True, ahead=3.5), Tile(16, stages=4)),
    (False, 16): Plan(
        Tile(16, stages=7, ahead=1.2), Tile(16, stages=7, parts=3, ahead=4),
        Tile(16, stages=7, ahead=4), Tile(16, stages=7, parts=6, ahead=3.5), Tile(16, stages=4)),
    (False, 32): Plan(
        Tile(16, stages=7, ahead=3.7), Tile(16, parts=6, held=1, ahead=1.2),
        Tile(16, stages=7, ahead=4), Tile(32, stages=5, parts=6, ahead=3.5), Tile(32, stages=4)),
    (False, 64): Plan(
        Tile(32, stages=5, ahead=1.2), Tile(32, stages=5, parts=3, ahead=4),
        Tile(32, stages=5, ahead=4), Tile(32, stages=5, parts=5, ahead=3.5), CUBLAS),
    (False, 128): Plan(
        Tile(64, stages=5, ahead=3.7), Tile(32, stages=6, parts=2, ahead=4),
        Tile(64, BK=64, stages=8, ahead=4), Tile(64, BK=64, stages=8, parts=5, early=True, ahead=3.5),
        CUBLAS),
    (False, 256): Plan(
        CUBLAS, Tile(128, stages=4, parts=3, ahead=4),
        CUBLAS, Tile(128, stages=4, parts=5, ahead=3.5), CUBLAS),
    (False, 512): Plan(
        CUBLAS, Tile(128, BK=64, stages=6, parts=2, ahead=4),
        CUBLAS, HALVES, CUBLAS),
    (True, 1): Plan(
        _vector(4, 4), _vector(2, 1, early=True),
        _vector(8, 4, ahead=2.5), _vector(4, 8, early=True), _vector(4, 2), attention_ahead=2.5),
    (True, 8): Plan(
        Tile(16, stages=7, early=True, ahead=5), Tile(16, parts=7, held=2, early=True, ahead=5),
        Tile(16, stages=7, early=True, ahead=4), Tile(8, parts=10, held=5, ahead=5), Tile(16, stages=4)),
    (True, 16): Plan(
        Tile(16, stages=7, early=True, ahead=4), Tile(16, stages=7, parts=5, ahead=4),
        Tile(16, stages=7, ahead=4), Tile(16, stages=7, parts=5, ahead=4), Tile(16, stages=4)),
    (True, 32): Plan(
        Tile(32, stages=5, early=True, ahead=2.5), Tile(32, stages=5, parts=5, ahead=5),
        Tile(32, stages=5, early=True, ahead=2.5), Tile(32, stages=5, parts=5, ahead=4), Tile(32, stages=4)),
    (True, 64): Plan(
        Tile(64, stages=5, early=True, ahead=4), Tile(64, stages=5, parts=5, ahead=4),
        Tile(64, stages=5, ahead=4), Tile(64, stages=5, parts=5, ahead=4), CUBLAS),
    (True, 128): Plan(
        CUBLAS, Tile(64, BK=64, stages=8, parts=2, ahead=4),
        CUBLAS, Tile(128, stages=4, parts=5, ahead=4), CUBLAS),
    (True, 512): Plan(
        CUBLAS, CUBLAS,
        CUBLAS, HALVES, CUBLAS),
}
# Few heads get large programs, which finish in one turn; many get small ones, which pack well.
DECODE_ATTENTION = {  # (long cache, the most heads a multiprocessor): slots a turn, warps
    (False, 1): (128, 8), (False, 2): (64, 4), (False, 6.5): (32, 2), (False, 1e9): (8, 1),
    (True, 1.5): (128, 8), (True, 12): (64, 4), (True, 1e9): (32, 2),
}
PACKED_ATTENTION = {True: (64, 4, 3), False: (16, 8, 1)}  # 16-bit heads up to 128 wide: tokens, warps, stages
NORM_WARPS = {512: 8, 1e9: 4}  # by the most rows
SAMPLER: dict[str, Any] = {"num_warps": 8, "maxnreg": 64}  # so that 512 rows run at once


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


def plan(rows: int, n_embd: int, half: bool, vectors: bool = True) -> Plan:
    wide = n_embd > NARROW
    if vectors and rows <= max(1, 2048 // n_embd):  # `_matvec` reads the weights again for each row
        return PRODUCTS[wide, 1]
    if 768 < n_embd <= NARROW:  # the row for 8 holds all of gpt2's QKV weights, and is slow where it cannot
        rows = max(rows, 16)
    for (for_wide, most), found in PRODUCTS.items():
        if half and for_wide == wide and max(rows, 2) <= most:
            return found
    return ALL_CUBLAS


def fitted(tile: Tile, M: int, N: int, K: int, gpu: Hardware) -> Tile:
    """The tile, within what this product and card can take."""
    if tile.BM == 0:
        return tile if K % (8 * tile.parts) == 0 else CUBLAS
    if tile.BM == 1:
        while tile.BN * K > 8192 * tile.warps and tile.warps < 16:  # its weights must fit in registers
            tile = tile._replace(warps=2 * tile.warps, BK=2 * tile.BK)
        return tile
    at_once = gpu.sms * (2 if tile.held else 1)
    parts = max(1, min(tile.parts, at_once // (cdiv(M, tile.BM) * cdiv(N, tile.BN))))
    room = gpu.shared_bytes // ((tile.BM + tile.BN) * tile.BK * 2)  # for tiles of K, held or on their way
    held = min(tile.held, room - 1)
    streamed = cdiv(K, tile.BK * parts) > held
    stages = min(max(tile.stages, 2), room - held) if streamed else 1
    return tile._replace(parts=parts, held=held, stages=stages)


def decode_attention(heads: int, slots: int, gpu: Hardware) -> tuple[int, int, int]:
    """Slots a turn, warps, and how many programs may share a head."""
    for (long, most), tile in DECODE_ATTENTION.items():
        if long == (slots > SHORT) and heads <= most * gpu.sms:
            BS, warps = tile
            break
    splits = 8 if slots > SHORT else 2
    while splits > 1 and splits * heads > gpu.sms:
        splits //= 2
    return BS, warps, splits


def attention_is_early(rows: int, n_embd: int) -> bool:
    return n_embd > NARROW or not (rows <= 2 or 16 < rows <= 32)


def norm_warps(rows: int) -> int:
    return next(warps for most, warps in NORM_WARPS.items() if rows <= most)
