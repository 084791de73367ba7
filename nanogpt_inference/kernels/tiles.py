"""Every tile choice."""

from functools import cache as memoize
from typing import Any, NamedTuple

import torch
from triton import cdiv, next_power_of_2

NARROW = 1024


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


class Tile(NamedTuple):
    kernel: str
    BM: int = 1
    BN: int = 64
    BK: int = 128
    warps: int = 4
    stages: int = 1
    parts: int = 1
    fold: bool = False
    early: bool = False


class Attention(NamedTuple):
    BS: int
    warps: int
    splits: int
    early: bool


def attention(B, H, D, gpu):
    sizes = ((1, 128, 8), (2, 64, 4), (6.5, 32, 2), (12, 16, 2))
    BS, warps = next(((s, w) for crowd, s, w in sizes if B * H <= crowd * gpu.sms), (8, 1))
    return Attention(BS, warps, next((s for s in (8, 4, 2) if s * B * H <= gpu.sms), 1), B > 2 or H * D > NARROW)


def packed_attention(BD, half):
    return (64, 4, 3) if half and BD <= 128 else (16, 8, 1)


def sampler(B):
    return True, 8


def vec(N, K, norm):
    warps = min(16, next_power_of_2(cdiv(K, 1024)))
    return Tile("matvec", 1, 4 if K <= 1024 or N >= 4 * K else 2, 256 * warps, warps, fold=True, early=min(N, K) > NARROW or norm)


def mat(M, N, K, split, gpu, half):
    BN, BK = 64, 128
    heights, room = ((16, 32, 64, 128), gpu.sms // 4) if split else ((16, 32, 64), gpu.sms)
    BM = next((h for h in heights if cdiv(M, h) * cdiv(N, BN) <= room or M <= h <= 32), None)
    if BM is None or not half:
        return Tile("cublas", parts=2 if split and M <= 512 and K > N and K % 16 == 0 else 1)
    tiles = cdiv(M, BM) * cdiv(N, BN)
    sharers = max(1, min(6, gpu.sms // tiles, K // 256)) if split else 1
    stages = min(4 if tiles > gpu.sms else 7 if BM == 16 else 5, gpu.shared_bytes // ((BM + BN) * BK * 2))
    return Tile("matmul", BM, BN, BK, 4, stages, sharers, early=K > NARROW and N == 3 * K)


def decode(M, c, half, gpu):
    C, I, V = c.n_embd, c.n_inner or 4 * c.n_embd, c.vocab_size
    shapes = dict(qkv=(3 * C, C), proj=(C, C), fc=(I, C), out=(C, I), head=(V, C))
    plan = {"attn": attention(M, c.n_head, C // c.n_head, gpu), "kv1": None, "kv2": None, "norm_warps": 0}
    if M <= max(1, 2048 // C):
        plan |= {k: vec(*s, k not in ("proj", "out")) for k, s in shapes.items()}
        if C <= NARROW:
            plan |= {"proj>": (("fc", 0, 2.5),), "out>": (("next", 0, 2.5),)}
    else:
        plan |= {k: mat(M, *s, k in ("proj", "out"), gpu, half) for k, s in shapes.items()}
        plan |= {"qkv>": (("proj", 0, 4),), "proj>": (("fc", 0, 4),), "fc>": (("out", 0, 4),), "out>": (("next", 0, 4),)}
    return plan


PREFILL = dict.fromkeys(("qkv", "proj", "fc", "out", "head"), Tile("cublas")) | {"norm_warps": 4}
