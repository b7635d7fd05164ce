"""The `epistemic` stage, on streams in which the reference's certainty is planted."""

import numpy as np
import pytest
import torch
from sklearn.metrics import precision_recall_curve

from knowsteer.artifacts.catalog import Catalog
from knowsteer.artifacts.profile import Manifest, Profile
from knowsteer.calibrate.activations import Activations
from knowsteer.calibrate.engine.batch import Snippet
from knowsteer.calibrate.engine.local import Captured
from knowsteer.calibrate.stages import epistemic
from knowsteer.calibrate.tokens import Tokens
from knowsteer.models.shape import ModelShape

SHAPE = ModelShape(model_type="llama", n_layers=2, d_model=8)


def document(index):
    """Layer 1 says how much surer the reference is. No layer says how unsure the model is."""
    generator = torch.Generator().manual_seed(index)
    streams = dict(enumerate(torch.randn(2, 60, 8, generator=generator)))
    entropy = 4 * torch.rand(60, generator=generator)
    reference = Captured(torch.zeros(0), entropy * torch.sigmoid(2 * streams[1][:, 3] + 1))
    snippet = Snippet.read_from([0] * 61, 1)
    return Activations(snippet, index % 6, [], streams, entropy, reference)


def test_the_score_joins_the_stream_and_the_entropy(monkeypatch):
    monkeypatch.setattr("knowsteer_common.statistics._RESAMPLES", 20)
    documents = [*map(document, range(100))]
    catalog = Catalog(Profile(Manifest(model="tiny", shape=SHAPE), {}))
    result = epistemic.fit(documents[:20], documents[20:], catalog)
    text = result.figures["epistemic"]["text"]
    assert text["precision_at_recall_0.4"]["value"] > 0.95
    assert text["baseline_precision_at_recall_0.4"]["value"] < 0.3
    assert text["calibration_error"]["value"] < 0.03
    tokens = Tokens.of(documents[:2])
    served = epistemic.scores_of(result.readouts["epistemic"], result.tensors, catalog, tokens)
    assert served[tokens.entropy < 0.8].max() < 1e-3


@pytest.mark.parametrize("seed", range(5))
def test_precision_at_recall_equals_scikit_learns(seed, monkeypatch):
    monkeypatch.setattr("knowsteer_common.statistics._RESAMPLES", 20)
    rng = np.random.default_rng(seed)
    labels = rng.random(300) < 0.2
    scores = (labels + rng.normal(size=300)).round(seed % 2)  # With many ties.
    precision, recall, _ = precision_recall_curve(labels, scores)
    found = epistemic.precision_at_recall(labels, scores, np.arange(300))
    assert found["value"] == pytest.approx(precision[recall >= 0.4][-1], abs=1e-3)
