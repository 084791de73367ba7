"""A model for lm-evaluation-harness, which gives what its own `HFLM` gives."""

from itertools import groupby
from typing import Any

from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text

from nanogpt_inference.api import load
from nanogpt_inference.loading.texts import Unpadded


class Adapter(TemplateLM):
    def __init__(self, pretrained: Any = "gpt2", **options: Any) -> None:
        """It takes the arguments of `load`. The harness adds batch sizes, which we choose."""
        super().__init__()
        for name in ("batch_size", "max_batch_size"):
            options.pop(name, None)
        self.gpt = load(options.pop("name", pretrained), **options)

    @property
    def eot_token_id(self) -> int | None:
        return self.gpt.tokenizer.eot

    @property
    def prefix_token_id(self) -> int:
        return self.gpt.tokenizer.start_token("the harness needs one")

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> Unpadded:
        """Some tokenizers begin every text with the start token. A text gets it only once."""
        tokenizer = self.gpt.tokenizer
        ids, added = tokenizer.encode(string), tokenizer.encode("")[:1]
        if added and ids[:1] == added and (add_special_tokens is False or ids[1:2] == added):
            ids = ids[1:]
        return Unpadded(ids)

    def _loglikelihood_tokens(self, requests: list, **unused: Any) -> list[tuple[float, bool]]:
        for pair, _, ending in requests:
            if not ending:  # its log-probability would be 0, and beat every other
                raise ValueError(f"the continuation of {pair!r:.200} has no token of its own")
        contexts = [Unpadded(context) for _, context, _ in requests]
        endings = [[Unpadded(ending)] for _, _, ending in requests]
        return [
            (score.logprob, score.greedy) for score in self.gpt.score(contexts, endings, overlap=0)
        ]

    def loglikelihood_rolling(self, requests: list, **_: Any) -> list[float]:
        texts = [Unpadded([self.prefix_token_id, *self.tok_encode(r.args[0])]) for r in requests]
        return [score.logprob for score in self.gpt.score(texts, overlap=0)]

    def generate_until(self, requests: list, **_: Any) -> list[str]:
        texts = []
        for settings, alike in groupby(requests, lambda request: request.args[1]):
            texts += self._generate([request.args[0] for request in alike], settings)
        return texts

    def _generate(self, contexts: list[str], settings: dict[str, Any]) -> list[str]:
        options: Any = normalize_gen_kwargs(settings)
        is_greedy = not options.pop("do_sample") and not options.get("temperature")
        options = {"top_k": 50, "temperature": 0 if is_greedy else 1} | options  # transformers'
        if options.pop("num_beams", 1) != 1:
            raise ValueError("there is no beam search: leave num_beams out")
        stop, n = options.pop("until"), options.pop("max_gen_toks")
        room = self.gpt.net.config.block_size - n
        if room < 1:
            raise ValueError(f"{n} new tokens leave no room for a context: lower max_gen_toks")
        prompts = [Unpadded(self.tok_encode(context)[-room:]) for context in contexts]
        samples = self.gpt.generate(
            prompts, max_new_tokens=n, stop=stop, include_stop=True, **options
        )
        tokenizer = self.gpt.tokenizer
        hidden = {tokenizer.eot, tokenizer.bos, tokenizer.pad}
        texts = [
            tokenizer.decode(t for t in sample.tokens if t not in hidden) for sample in samples
        ]
        return [postprocess_generated_text(text, stop, None) for text in texts]
