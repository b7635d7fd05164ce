"""The model in this process: any family, any dtype and batch size, and fits on a device."""

import numpy as np
import pytest
import torch

from knowsteer.calibrate.collect.batch import Batch, Passage
from knowsteer.calibrate.collect.engine import OneByOne
from knowsteer.calibrate.collect.model import LanguageModel
from knowsteer.calibrate.fit import linear
from knowsteer.steering.plan import Action, random_direction
from support import tiny
from support.reference import Reference

PROMPTS = [[5, 6, 7, 8, 9, 10], [5, 6, 7, 30, 31], [40, 41, 42]]
PUSH = Action({"random": 1}, "add", random_direction(1, tiny.D_MODEL), 3.0, (0,), 1, 3)


@pytest.mark.parametrize("family", ["opt", "starcoder2", "qwen3_5_text", "mamba"])
def test_a_family_that_is_unlisted_or_unpackable_gives_the_references_answers(
    family, folder_of, tmp_path
):
    lm, reference = (
        LanguageModel(str(folder_of(family)), tmp_path),
        Reference(tiny.model(family), None),
    )
    passages = [Passage(tokens, [1, len(tokens) - 1], [PUSH]) for tokens in PROMPTS]
    captures = lm.capture("", passages, [0, 2], predictions=True)
    for each, capture, reply in zip(passages, captures, lm.generate("", passages, 3), strict=True):
        run = reference.run(each.tokens, [PUSH.receipt()])
        expected = torch.stack(run.streams, 1)[each.positions][:, [0, 2]]
        torch.testing.assert_close(capture.stream, expected, atol=1e-3, rtol=1e-3)
        assert abs(capture.logprobs[0] - run.logprobs[1, each.tokens[2]]) < 1e-3
        greedy = reference.greedy(each.tokens, [PUSH.receipt()], 3)
        assert [*reply.tokens, 1][:3] == greedy[: len(reply.tokens) + 1]


def test_samples_that_take_turns_differ_and_know_their_prompt(folder_of, tmp_path):
    backend, seen = LanguageModel(str(folder_of("mamba")), tmp_path).backend, set()

    def keep(grown):
        seen.update(each.prompt for each in grown)
        return [each for each in grown if each.prompt == 0]

    drawn = backend.generate([*map(Passage, PROMPTS[:2])], 2, samples=4, keep=keep)
    assert isinstance(backend, OneByOne)
    assert seen == {0, 1}
    assert [(each.prompt, len(each.logprobs)) for each in drawn] == [(0, 2)] * 4 + [(1, 1)] * 4
    assert len({tuple(each.tokens) for each in drawn}) > 4


def test_the_dtype_and_the_batch_size_are_those_asked_for(folder_of, tmp_path, monkeypatch):
    sizes, prefill = [], Batch.prefill
    monkeypatch.setattr(Batch, "prefill", lambda b: sizes.append(len(b.last_rows)) or prefill(b))
    passages, found = [Passage.read_from(tokens, -1) for tokens in PROMPTS], {}
    for dtype, size in (("float32", 2), ("bfloat16", 3)):
        lm = LanguageModel(str(folder_of("llama")), tmp_path, dtype, batch_size=size)
        found[dtype] = torch.cat([each.stream for each in lm.generate("", passages, 1, [2])])
        assert lm.engine.module.dtype == getattr(torch, dtype)
    assert sizes == [2, 1, 3]
    assert 0 < (found["bfloat16"] - found["float32"]).norm() < 0.05 * found["float32"].norm()


@pytest.mark.parametrize("c", [1e-3, 1e-1])
def test_the_fits_for_a_device_are_scikit_learns(c, monkeypatch):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(400, 30)).astype(np.float32)
    features -= features.mean(0)
    targets = features @ rng.normal(size=30) + 3 * rng.normal(size=400) + 5
    monkeypatch.setattr(linear, "_TOLERANCE", 1e-6)

    def weights():
        return linear.logistic(features, targets > 9, c), linear.ridge(features, targets, 1 / c)

    expected = weights()
    monkeypatch.setattr(linear, "_device_for", lambda _: linear.best_device())
    for found, own in zip(weights(), expected, strict=True):
        assert np.linalg.norm(found - own) < 0.01 * np.linalg.norm(own)
