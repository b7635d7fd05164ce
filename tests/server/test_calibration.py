"""Through either engine, calibration's two verbs give what they give in process."""

import pytest
import torch

from knowsteer.calibrate.engine import remote
from knowsteer.calibrate.engine.batch import Snippet
from knowsteer.calibrate.engine.remote import RemoteEngine
from knowsteer.calibrate.model import LanguageModel
from knowsteer.steering.plan import Action, random_direction
from support import tiny
from support.served import TOLERANCE, prompt_of

PUSH = Action({}, "add", random_direction(1, tiny.D_MODEL), 5.0, (0,), 2, 6)
REMOVAL = Action({}, "orthogonalize", random_direction(2, tiny.D_MODEL), 0, (0, 1, 2), 0, None)
SNIPPETS = [
    Snippet(prompt_of(8 + seed, seed), [3, 7 + seed], steering)
    for seed, steering in enumerate([(), (), (), [PUSH], [REMOVAL]])
]


@pytest.fixture
def models(server, folder_of, tmp_path):
    connection, folder = RemoteEngine(server.url, None, 8), str(folder_of("llama"))
    connection.limits = {**connection.limits, "batch": 2}
    return LanguageModel(folder, tmp_path), LanguageModel(folder, tmp_path, server=connection)


def assert_near(found, expected, within=TOLERANCE):
    found, expected = torch.as_tensor(found), torch.as_tensor(expected)
    torch.testing.assert_close(found, expected, atol=within, rtol=within, equal_nan=True)


def test_captures_agree(models):
    pairs = zip(*(lm.capture("", SNIPPETS, [0, 2], predictions=True) for lm in models), strict=True)
    for own, served in pairs:
        for name in ("stream", "entropy", "logprobs"):
            assert_near(getattr(served, name), getattr(own, name))
        assert_near(served.top_chances, own.top_chances[:, :20])
        assert served.top_tokens[:, :3].equal(own.top_tokens[:, :3])


def test_greedy_completions_and_their_traces_agree(models, monkeypatch):
    monkeypatch.setattr(remote, "_ROUND", 4)
    pairs = zip(*(lm.generate("", SNIPPETS, 6, [1], trace=True) for lm in models), strict=True)
    for own, served in pairs:
        assert (served.tokens, served.finish) == (own.tokens, own.finish)
        for name in ("stream", "first_entropy", "logprobs", "entropies"):
            assert_near(getattr(served, name), getattr(own, name))
        assert_near(served.trace, own.trace, 0.02)


def test_an_end_token_is_scored_and_not_kept(models):
    own, served = models
    head = own.engine.logit_lens(torch.eye(tiny.D_MODEL))[:, 1]
    to_end = Action({}, "add", (head / head.norm()).numpy(), 500.0, (2,), 8, 9)
    prompt = Snippet(prompt_of(8, 0), (), [to_end])
    (expected,), (found,) = (lm.generate("", [prompt], 4) for lm in (own, served))
    assert (len(found.tokens), found.tokens, found.finish) == (1, expected.tokens, "stop")
    assert_near(found.logprobs, expected.logprobs)


def test_samples_follow_the_models_own_chances_and_can_be_dropped(models, server):
    """The model's generation_config would allow only two tokens."""
    prompt = prompt_of(8, 0)
    drawn = models[1].backend.generate([Snippet(prompt)], 3, samples=16, keep=lambda _: [])
    assert [len(each.logprobs) for each in drawn] == [1] * 16
    assert len({tuple(each.tokens) for each in drawn}) > 4
    logprobs = server.reference.run(prompt).logprobs[-1]
    assert_near([c.logprobs[0] for c in drawn], [logprobs[(c.tokens or [1])[0]] for c in drawn])
