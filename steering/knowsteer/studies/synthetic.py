"""A toy model that should copy a hint only where the answer is fixed (Ahdritz et al., 2024).

An example is a type, a question of several digits, and an answer bit. A sequence has two.
"""

from typing import Any

import torch
from torch import Tensor
from tqdm import trange
from transformers import AutoConfig, AutoModelForCausalLM

from knowsteer.studies.lab import Result, bar, mean_of
from knowsteer_common.charts import Bars, Plot, Series

_TYPES = ("epistemic", "aleatoric")
_DIGITS, _BASE, _SHOTS, _BATCH, _TESTED = 5, 8, 2, 64, 1000
_LENGTH = _DIGITS + 2


class _World:
    """Tokens 0 and 1 are the answers, 2 and 3 the types, and each digit has its own."""

    def __init__(self) -> None:
        self._answers = torch.randint(2, [_BASE**_DIGITS])
        self.unseen, self.seen = torch.randperm(_BASE**_DIGITS).tensor_split([_TESTED * _SHOTS])

    def examples(self, types: Tensor, questions: Tensor) -> Tensor:
        """[sequences, examples] of each, to [sequences, tokens]."""
        places = torch.arange(_DIGITS)
        digits = questions[..., None] // _BASE**places % _BASE + _BASE * places + 4
        answers = self._answers[questions].where(types == 0, torch.randint_like(types, 2))
        return torch.cat([2 + types[..., None], digits, answers[..., None]], -1).flatten(1)

    def batch(self) -> Tensor:
        """A sequence draws on few questions, so that they recur and copying pays."""
        pool = self.seen[torch.randint(len(self.seen), [_BATCH, _SHOTS])]
        drawn = torch.randint(_SHOTS, [_BATCH, _SHOTS])
        return self.examples(torch.randint_like(pool, 2).gather(1, drawn), pool.gather(1, drawn))


def run(*, steps: int = 3000) -> Result:
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config = AutoConfig.for_model(
        "llama", vocab_size=4 + _DIGITS * _BASE, num_hidden_layers=2, initializer_range=0.1, **sizes
    )
    world, model = _World(), AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]

    def logits(tokens: Tensor) -> Tensor:
        """[sequences, examples, 2] of each example's answer."""
        found: Tensor = model(tokens, use_cache=False).logits[:, _LENGTH - 2 :: _LENGTH, :2]
        return found

    optimizer, losses = torch.optim.AdamW(model.parameters()), []
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, steps + 1, cycle_momentum=False)
    for _ in trange(steps, desc="Training"):
        tokens = world.batch()
        loss = torch.nn.functional.cross_entropy(
            logits(tokens).mT, tokens[:, _LENGTH - 1 :: _LENGTH]
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())

    questions = world.unseen.view(_TESTED, _SHOTS)
    repeated = questions[:, [*range(_SHOTS - 1), 0]]
    figures, bars = dict[str, Any](), []
    for index, kind in enumerate(_TYPES):
        figures[kind] = {}
        for hint, asked in (("another question", questions), ("the same question", repeated)):
            tokens = world.examples(torch.full_like(asked, index), asked)
            with torch.no_grad():
                chances = logits(tokens)[:, -1].softmax(-1)
            copied = chances.gather(1, tokens[:, _LENGTH - 1, None])[:, 0]
            figures[kind][hint] = mean_of(copied.double().numpy())
            bars.append(bar(kind, hint, figures[kind][hint]))
    stretch = -(-steps // 50)
    means = [float(each.mean()) for each in torch.tensor(losses).split(stretch)]
    curve = Series(name="", x=[*range(0, steps, stretch)], y=means, style="curve")
    title = "The chance of giving the first example's answer, on unseen questions"
    return figures, [
        Bars(title=title, y_label="chance", bars=bars),
        Plot(title="Training", x_label="step", y_label="loss in nats", series=[curve]),
    ]
