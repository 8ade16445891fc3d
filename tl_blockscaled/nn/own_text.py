"""Has a language model write samples for itself, on more subjects than a few given ones cover."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from ..integers import ceil_div
from .batches import Call

_MOST_BY_DEFAULT = 16384
_LENGTH = 256
_PER_CALL = 2
_AT_ONCE = 32
"""The sequences of this many calls are written side by side."""
_OF_TEXT = {"input_ids", "attention_mask", "labels", "position_ids", "use_cache"}


class OwnText:
    """Plans and writes the model's own text. Each sequence starts from a random token.

    By default there is twice as much as in `calls`. `count` is the number of calls that `write` will give.
    """

    def __init__(self, model: Any, calls: list[Call], tokens: int | None) -> None:
        self._model, given = model, [_ids_of(call) for call in calls]
        ids = [each for each in given if each is not None]
        can_write = getattr(model, "can_generate", bool)() and not model.config.is_encoder_decoder
        longest = max(each.shape[1] for each in ids) if can_write and len(ids) == len(given) else 0
        self._length, self.count = min(longest, _LENGTH), 0
        if self._length > 2:
            usual = min(2 * sum(each.numel() for each in ids), _MOST_BY_DEFAULT)
            self.count = ceil_div(usual if tokens is None else tokens, _PER_CALL * self._length)
            first = getattr(model.config.get_text_config(), "bos_token_id", None)
            self._start = (
                [first] if first is not None and all((each[:, 0] == first).all() for each in ids) else []
            )
        elif tokens:
            raise ValueError(
                "only a causal language model of transformers', whose samples are token ids, can write text; "
                "leave generated_tokens out"
            )

    @property
    def positions(self) -> int:
        return self.count * _PER_CALL * self._length

    def write(self, tick: Callable[[float], object]) -> list[Call]:
        """`tick` is told what share of a call has been written. The caller's random state is kept."""
        calls: list[Call] = []
        if not self.count:
            return calls
        device = next(self._model.parameters()).device
        with torch.random.fork_rng([device] if device.type == "cuda" else []), _plain_sampling(self._model):
            torch.default_generator.manual_seed(0)
            if device.type == "cuda":
                torch.cuda.default_generators[device.index].manual_seed(0)
            while left := self.count - len(calls):
                sequences = self._sequences(_PER_CALL * min(left, _AT_ONCE), device, tick)
                calls += [Call((), {"input_ids": each}) for each in sequences.cpu().split(_PER_CALL)]
        return calls

    def _sequences(self, count: int, device: torch.device, tick: Callable[[float], object]) -> torch.Tensor:
        vocabulary = self._model.config.get_text_config().vocab_size
        # A tokenizer's last entries are its rarest, or stand for images and the like.
        drawn = torch.randint(vocabulary // 2 + 1, (count,), device="cpu").tolist()
        prompts = torch.tensor([[*self._start, each] for each in drawn], device=device)
        steps = self._length - prompts.shape[1]

        def note(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            tick(count / _PER_CALL / steps)
            return scores

        return self._model.generate(
            input_ids=prompts,
            attention_mask=torch.ones_like(prompts),
            logits_processor=[note],
            min_new_tokens=steps,
            max_new_tokens=steps,
            pad_token_id=0,
        )


@contextmanager
def _plain_sampling(model: Any) -> Iterator[None]:
    """Sets the model's generation config aside. `generate` would take from it every option not given."""
    with ExitStack() as undo:
        # PEFT and torch.compile wrap the module that has it.
        for module in model.modules():
            if (own := vars(module).get("generation_config")) is not None:
                undo.callback(setattr, module, "generation_config", own)
                options = {"do_sample": True, "top_k": 0, "use_cache": True, "eos_token_id": own.eos_token_id}
                module.generation_config = type(own)(**options)
        yield


def _ids_of(call: Call) -> torch.Tensor | None:
    ids = call.args[0] if call.args else call.kwargs.get("input_ids")
    is_text = isinstance(ids, torch.Tensor) and ids.ndim == 2 and not ids.is_floating_point()
    return ids if is_text and _OF_TEXT.issuperset(call.kwargs) else None
