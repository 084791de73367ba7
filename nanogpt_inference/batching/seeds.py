"""Which random numbers each sample gets."""

import hashlib
from array import array
from collections import Counter
from collections.abc import Callable, Sequence

import torch


class Keys:
    """A sample's key comes from the seed, its prompt's tokens, and its number among their samples.

    So it does not depend on the batch or on other prompts, but a repeated prompt gets new keys.
    """

    def __init__(
        self, prompts: Sequence[array], seed_of: Callable[[int], int], num_samples: int
    ) -> None:
        self.prompts = prompts
        self.seed_of = seed_of  # by a prompt's index
        self.num_samples = num_samples
        self.hashes: list[bytes] = []  # of each prompt with its seed
        self.earlier: list[int] = []  # how many samples of the same hash come before its own
        self.samples_of: Counter[bytes] = Counter()

    def key(self, prompt_index: int, sample_index: int) -> int:
        while len(self.hashes) <= prompt_index:  # hashed only now, while the device is busy
            self._hash_next_prompt()
        number = self.earlier[prompt_index] + sample_index
        digest = hashlib.blake2b(self.hashes[prompt_index] + b"%d" % number, digest_size=8).digest()
        return int.from_bytes(digest, "little") >> 2  # which leaves room to count on in an int64

    def _hash_next_prompt(self) -> None:
        index = len(self.hashes)
        source = f"{self.seed_of(index)} ".encode() + self.prompts[index].tobytes()
        digest = hashlib.blake2b(source, digest_size=16).digest()
        self.hashes.append(digest)
        self.earlier.append(self.samples_of[digest])
        self.samples_of[digest] += self.num_samples


def seed_from_torch() -> int:
    return int(torch.randint(2**62, (), device="cpu"))
