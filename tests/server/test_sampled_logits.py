"""A step's entropies come from the sampler's logits, and rejected drafts leave no rows."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from knowsteer.artifacts.catalog import Catalog, saes_of
from knowsteer.models.packed import PackedModel
from knowsteer.scoring.scores import Capture, scorer_for
from knowsteer.scoring.sensors import Run, Sampled, Sensors, entropy
from support import tiny


@pytest.mark.parametrize("seed", range(12))
def test_only_needed_tokens_that_the_sampler_skips_pass_through_the_head(seed):
    rng, profile = np.random.default_rng(seed), tiny.profile(tiny.model("llama").config)
    catalog = Catalog(profile, saes_of(profile))
    starts, lengths = rng.integers(1, 9, 8), rng.integers(1, 7, 8)
    n_sampled = rng.integers(lengths + 1)
    rejected = rng.integers(np.maximum(n_sampled, 1))
    scorers = [
        scorer_for(("entropy",) if rng.random() < 0.7 else (), catalog, False, seed % 2 == 1)
        for _ in starts
    ]
    readings = [each.reading(*sorted(rng.integers(10, size=2).tolist())) for each in scorers]
    logits = torch.tensor(rng.normal(size=(lengths.sum(), 20)), dtype=torch.float32)

    chosen = torch.tensor(rng.integers(20, size=(8, 6)), dtype=torch.int32)
    sampled, through_head, expected, surprises, token = [], [], {}, {}, 0
    for run, (start, end) in enumerate(zip(starts, starts + lengths, strict=True)):
        for position in range(start, end):
            needed = scorers[run].entropy and position >= readings[run].first_entropy
            if position >= end - n_sampled[run]:
                sampled.append(token)
            elif needed:
                through_head.append(token)
            if readings[run].first <= position < end - rejected[run]:
                nats = float(torch.distributions.Categorical(logits=logits[token]).entropy())
                expected[run, position] = pytest.approx(nats, abs=1e-5) if needed else None
                if needed and seed % 2 and (draft := position - end + n_sampled[run]) >= 0:
                    nats = -float(logits[token].log_softmax(-1)[chosen[run, draft]])
                    surprises[run, position + 1] = pytest.approx(nats, abs=1e-5)
            token += 1

    asked, sensors = [], Sensors(catalog, 64, torch.device("cpu"), keep_all=False)
    pending = sensors.start(
        (starts, lengths, *np.array([*map(sensors.summary_of, readings)]).T),
        readings.__getitem__,
        lambda tokens: asked.extend(tokens.tolist()) or logits[tokens],
        Sampled(n_sampled, logits[sampled]),
    )
    pending.note_chosen(chosen)
    readings = pending.collect()._replace(rejected=rejected)
    assert {(run, at): value for run, at, value in readings.surprises()} == surprises
    found = {
        (run, position): row[-1] if seed % 2 else scorers[run].value("entropy", row)
        for run, start, rows in readings.rows(scorers.__getitem__)
        for position, row in enumerate(rows, start)
    }
    assert found == expected
    assert asked == through_head


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("scale", "shift"), [(0.1, 0), (5, 30), (300, -100)])
def test_entropy_is_exact_for_any_logits(dtype, scale, shift):
    logits = torch.randn(6, 50_000, generator=torch.Generator().manual_seed(0)) * scale + shift
    logits[1, 7:], logits[2, 3], logits[3, 3] = -torch.inf, torch.nan, torch.inf
    logits = logits.to(dtype)
    exact = torch.special.entr(logits.double().softmax(-1)).sum(-1).float()
    torch.testing.assert_close(entropy(logits), exact, atol=2e-4, rtol=0, equal_nan=True)


class Largest(TorchDispatchMode):
    """The largest tensor that is made on the device, which here is all but `torch.empty`'s."""

    size = 0

    def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
        made = op(*args, **kwargs or {})
        if isinstance(made, torch.Tensor) and not op.is_view and "empty" not in str(op):
            self.size = max(self.size, made.numel())
        return made


def test_a_capture_takes_little_of_the_devices_memory_however_large_it_is():
    profile, n_tokens, vocabulary = tiny.profile(tiny.model("llama").config), 4096, 200
    catalog = Catalog(profile, saes_of(profile))
    sensors = Sensors(catalog, n_tokens, torch.device("cpu"), keep_all=True)
    streams = torch.randn(tiny.N_LAYERS, n_tokens, tiny.D_MODEL)
    for layer, stream in enumerate(streams):
        sensors.by_layer[layer].record(stream)
    capture = Capture((2, 0, 1), np.arange(n_tokens).tobytes())
    reading = scorer_for(("entropy",), catalog, False).reading(0)._replace(capture=capture)
    with Largest() as largest:
        run = Run(0, n_tokens, None, reading)
        ((_, _, rows),) = sensors.read([run], lambda at: torch.zeros(len(at), vocabulary))()
    found = np.frombuffer(b"".join(row[-1] for row in rows), np.float32)
    assert np.array_equal(found, streams[[2, 0, 1]].transpose(0, 1).numpy().ravel())
    assert largest.size <= max(256 * tiny.D_MODEL, sensors._probed.numel()) < streams.numel() / 8


def test_the_embedded_engine_multiplies_by_its_head_once_for_each_token(embedded, monkeypatch):
    counts, logits = [], PackedModel.logits

    def counted(model, hidden):
        counts.append(len(hidden))
        return logits(model, hidden)

    monkeypatch.setattr(PackedModel, "logits", counted)
    extra = {"scores": ["entropy"], "claims": True, "entities": "auto", "ignore_eos": True}
    scores = embedded.chat(extra=extra).choices[0].message.token_scores
    assert all(entry["entropy"] > 0 for entry in scores)
    assert counts == [1] * 6
