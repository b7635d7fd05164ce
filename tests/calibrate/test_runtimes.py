"""The model in this process: any family, any dtype and any batch size."""

import pytest
import torch

from knowsteer.calibrate.engine.batch import Batch, Snippet
from knowsteer.calibrate.engine.local import OneByOne
from knowsteer.calibrate.model import LanguageModel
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
    snippets = [Snippet(tokens, [1, len(tokens) - 1], [PUSH]) for tokens in PROMPTS]
    captures = lm.capture("", snippets, [0, 2], predictions=True)
    for each, capture, reply in zip(snippets, captures, lm.generate("", snippets, 3), strict=True):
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

    drawn = backend.generate([*map(Snippet, PROMPTS[:2])], 2, samples=4, keep=keep)
    assert isinstance(backend, OneByOne)
    assert seen == {0, 1}
    assert [(each.prompt, len(each.logprobs)) for each in drawn] == [(0, 2)] * 4 + [(1, 1)] * 4
    assert len({tuple(each.tokens) for each in drawn}) > 4


def test_the_dtype_and_the_batch_size_are_those_asked_for(folder_of, tmp_path, monkeypatch):
    sizes, prefill = [], Batch.prefill
    monkeypatch.setattr(Batch, "prefill", lambda b: sizes.append(len(b.last_rows)) or prefill(b))
    snippets, found = [Snippet.read_from(tokens, -1) for tokens in PROMPTS], {}
    for dtype, size in (("float32", 2), ("bfloat16", 3)):
        lm = LanguageModel(str(folder_of("llama")), tmp_path, dtype, batch_size=size)
        found[dtype] = torch.cat([each.stream for each in lm.generate("", snippets, 1, [2])])
        assert lm.engine.module.dtype == getattr(torch, dtype)
    assert sizes == [2, 1, 3]
    assert 0 < (found["bfloat16"] - found["float32"]).norm() < 0.05 * found["float32"].norm()
