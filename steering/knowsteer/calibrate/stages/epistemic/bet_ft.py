"""BET-FT's entropies: the model's own, after its head is tuned towards the reference's guesses.

The head is tuned through a square matrix in front of it, which takes a thousandth of the memory
that tuning a large vocabulary would.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from knowsteer.calibrate.activations import Activations
from knowsteer.calibrate.model import LanguageModel
from knowsteer.calibrate.probes import TEST
from knowsteer.calibrate.protocols import divergence
from knowsteer.calibrate.tokens import Tokens
from knowsteer.scoring.sensors import entropy

_BATCH, _LEARNING_RATE, _MOST_TOKENS = 128, 1e-4, 12_000


def tuned_entropy(
    model: LanguageModel, documents: Sequence[Activations]
) -> Callable[[Tokens], np.ndarray]:
    module, top = model.engine.module, model.shape.n_layers - 1
    identity = torch.eye(model.shape.d_model, device=module.device)
    with torch.no_grad():  # The packed head keeps no plain weights.
        head = module.lm_head(identity.to(module.dtype)).float()
    head = head / getattr(model.config, "logits_scaling", 1)
    cap = getattr(model.config, "final_logit_softcapping", None)
    matrix = nn.Parameter(identity)

    def hidden(tokens: Tokens) -> Tensor:
        return model.engine.normed(torch.as_tensor(tokens.features(top))).float()

    def logits(x: Tensor) -> Tensor:
        raw: Tensor = x @ matrix @ head
        return cap * torch.tanh(raw / cap) if cap else raw

    train = Tokens.of([each for each in documents if each.fold != TEST]).at_most(_MOST_TOKENS)
    guesses = [each.reference for each in train.snippets if each.reference]
    ids = torch.tensor(train.pick([each.top_tokens for each in guesses]), device=module.device)
    chances = torch.tensor(train.pick([each.top_chances for each in guesses]), device=module.device)
    x, optimizer = hidden(train), torch.optim.Adam([matrix], _LEARNING_RATE)
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
    for rows in tqdm(order.split(_BATCH), "Tuning the head"):
        optimizer.zero_grad()
        divergence(chances[rows], logits(x[rows]).softmax(-1).gather(1, ids[rows])).backward()
        optimizer.step()

    @torch.no_grad()
    def entropies(tokens: Tokens) -> np.ndarray:
        return torch.cat([entropy(logits(x)) for x in hidden(tokens).split(_BATCH)]).cpu().numpy()

    return entropies
