"""Calibration under SmolLM3's real tokenizer and template, over a tiny model.

It is wired to think " Spain" and then to answer " France".
"""

import json
from datetime import datetime
from itertools import pairwise

import pytest
import torch
from transformers import AutoTokenizer

from knowsteer.artifacts.profile import load_profile
from knowsteer.calibrate import labels
from knowsteer.calibrate.engine.batch import Snippet
from knowsteer.calibrate.engine.local import Completion
from knowsteer.calibrate.engine.reasoning import Reasoning
from knowsteer.calibrate.engine.template import ANY_CHAT, Template
from knowsteer.calibrate.model import LanguageModel
from knowsteer.calibrate.replies import take_exam
from knowsteer_common.entities import Entity
from knowsteer_common.errors import KnowsteerError
from knowsteer_server.cli import main
from support import exams, tiny

THINKING = {"enable_thinking": True}
SCRIPT = ["\n", "<think>", " Spain", "</think>", "\n\n", " France", "<|im_end|>"]


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM3-3B")


@pytest.fixture(scope="module")
def folder(tokenizer, tmp_path_factory):
    model, folder = tiny.model("smollm3"), tmp_path_factory.mktemp("thinker")
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    embedding = model.model.embed_tokens.weight.requires_grad_(False)
    model.lm_head.weight = head = torch.nn.Parameter(embedding.clone(), requires_grad=False)
    model.config.update({"tie_word_embeddings": False, "max_position_embeddings": 1024})
    for axis, pair in enumerate([*pairwise(SCRIPT), (" is", " France")]):
        (before,), (after,) = map(tokenizer.encode, pair)
        embedding[before, axis] += 40
        head[after, axis] += 4 / model.model.norm.weight[axis]
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def thinker(folder, tmp_path_factory):
    return LanguageModel(folder, tmp_path_factory.mktemp("cache"), variables=THINKING)


def test_thinking_is_off_unless_it_is_asked_for(tokenizer, tmp_path):
    for given, used, ending in (
        (None, {"enable_thinking": False}, "assistant\n<think>\n\n</think>\n"),
        ({}, {}, "assistant\n"),
        (THINKING, THINKING, "assistant\n"),
    ):
        template = Template(tokenizer, given, tmp_path)
        tokens, layout = template.laid_out(ANY_CHAT, "Be brief.", ["Mona Lisa"])
        assert template.variables == used
        assert tokenizer.decode(tokens[layout.prompt_end :]) == f"<|im_end|>\n<|im_start|>{ending}"
        assert template.is_mode({}) == (given is not None)
    assert Template(tiny.tokenizer("gemma2"), None, tmp_path).variables == {}


@pytest.mark.parametrize("name", ["enable_thinkng", "tools"])
def test_a_variable_that_would_do_nothing_is_refused(tokenizer, tmp_path, name):
    with pytest.raises(KnowsteerError, match=f"has no variable '{name}'"):
        Template(tokenizer, {name: True}, tmp_path)


def test_a_run_that_resumes_on_another_day_has_the_same_prompts(tokenizer, tmp_path):
    today = tokenizer.decode(Template(tokenizer, None, tmp_path).render(ANY_CHAT))
    first_day = datetime.fromisoformat((tmp_path / "date").read_text())
    assert f"Today Date: {first_day:%d %B %Y}" in today
    (tmp_path / "date").write_text("2025-07-08")
    assert "08 July 2025" in tokenizer.decode(Template(tokenizer, None, tmp_path).render(ANY_CHAT))


def test_the_answer_is_graded_and_not_the_reasoning(thinker):
    tasks = [exams.task(answers=[answer]) for answer in ("France", "Spain")]
    assert [reply.marks.wrong for reply in take_exam(thinker, tasks)] == [False, True]
    cities = [
        Entity(type="city", name=f"In{answer}", attributes={"a": [answer], "b": [answer]})
        for answer in ("France", "Spain")
    ]
    known = {each.entity.name: each.known for each in labels.label(thinker, cities)}
    assert known == {"InFrance": True, "InSpain": False}


def test_the_prompt_is_read_before_the_reasoning_and_the_trace_after_it(thinker):
    tokens = thinker.prompt("Where?", None, "Be brief.").tokens
    prompt = Snippet.read_from(tokens, -1)
    (reply,) = thinker.generate("", [prompt], 4, [1], trace=True)
    ((sample,),) = thinker.sample("", [prompt], 4, [1], 3, trace=True)
    for each in (reply, sample):
        assert thinker.tokenizer.decode(each.reasoning) == "<think> Spain</think>\n\n"
        assert (thinker.text(each.tokens), each.finish) == (" France", "stop")
    whole = [*tokens, *reply.reasoning, *reply.tokens]
    expected = thinker.streams("", [Snippet(whole, [len(tokens) - 1, len(whole) - 1])], [1])
    found = torch.cat([reply.stream, reply.trace.float()])
    torch.testing.assert_close(found, expected, atol=0.01, rtol=0.01)


@pytest.mark.parametrize(
    ("prompt", "reply", "before"),
    [
        ("assistant\n", "<think>\nSo.\n</think>\n\nParis is", "<think>\nSo.\n</think>\n\n"),
        ("assistant\n<think>\n", "So.</think>\nParis is", "So.</think>\n"),
        ("assistant\n", "\n<think>So, so", "\n<think>So, so\n</think>\n\n"),
        ("assistant\n", "<think>So.</think>", "<think>So.</think>"),
        ("assistant\n", "Paris is <think>", ""),
        ("assistant\n<think>\n\n</think>\n", "Paris is", ""),
    ],
)
@pytest.mark.parametrize("marks_are_tokens", [True, False])
def test_the_reasoning_ends_where_the_answer_starts(
    tokenizer, marks_are_tokens, prompt, reply, before
):
    tokenizer = tokenizer if marks_are_tokens else tiny.tokenizer("llama")
    marks = Reasoning(tokenizer, "<think>", "\n</think>\n\n")
    prompt, reply = tokenizer.encode(prompt), tokenizer.encode(reply)
    grown = Completion(0, torch.zeros(0), 0, 1)
    while not grown.finish and (not grown.tokens or marks.goes_on(prompt, grown.tokens)):
        grown = grown.extended(reply[len(grown.tokens)], 0, 1, len(reply))
    assert tokenizer.decode(marks.before_answer(prompt, grown)) == before


def test_the_profile_records_its_mode_and_is_not_added_to_in_another(folder, tmp_path):
    rows = [
        f"city,N{i} {end},{x},{x}"
        for i in range(10)
        for end, x in (("Paris", "France"), ("Zq", "Spain"))
    ]
    (tmp_path / "entities.csv").write_text("\n".join(["type,name,a,b", *rows]))
    out = tmp_path / "out"
    command = [
        "calibrate",
        folder,
        f"--out={out}",
        f"--entities={tmp_path}/entities.csv",
        "--quick",
    ]
    mode = f"--chat-template-kwargs={json.dumps(THINKING)}"
    main([*command, "--stages=keen", mode, "--max-reasoning-tokens=2", "--batch-size=16"])
    manifest = load_profile(out).manifest
    assert manifest.provenance["chat_template_kwargs"] == THINKING
    reasoning = manifest.provenance["reasoning"]
    assert (reasoning["max_tokens"], reasoning["cut_short"]["value"]) == (2, 1)
    assert manifest.provenance["entities_labelled"] == {"city known": 10, "city unknown": 10}
    with pytest.raises(SystemExit, match=r"another mode. Give --chat-template-kwargs '.*true}'"):
        main([*command, f"--from={out}", "--stages=report"])
