"""Steering in the dtypes that a GPU really serves in."""

import math

import pytest

from support.neighbours import side_by_side
from support.served import BFLOAT16, prompt_of, push
from support.setups import on, served_by

PROMPT = prompt_of(9, 0)
in_float16 = served_by("llama", "float16", ["transformers", "vllm", "gpu"])
LATER = {"layers": [1, 2]}


@pytest.mark.parametrize(
    "item",
    [
        {"random": 1, "alpha": 100, **LATER},
        {"random": 0, "op": "ablate", **LATER},
        {"random": 1, "op": "clamp", "value": 5_000, **LATER},
        {"sae": "jump", "latent": 3, "op": "clamp", "value": 4},
        {"random": 1, "op": "orthogonalize"},
    ],
    ids=lambda item: item.get("op", "add"),
)
@in_float16
def test_every_op_stays_finite_in_float16_at_a_norm_of_12000(served, item):
    names = ["known", "epistemic", "entropy", "jump/3"]
    choice = served.run(PROMPT, [*push(0, alpha=12_000), item], scores=names)["choices"][0]
    scores = [entry[name] for entry in choice["token_scores"][:-1] for name in names]
    assert all(map(math.isfinite, [*scores, *choice["logprobs"]["token_logprobs"]]))


@in_float16
def test_a_push_that_float16_cannot_hold_is_refused(served):
    response = served.post("/v1/completions", prompt=PROMPT, steering=push(0, alpha=1e6))
    assert response.status_code == 400
    assert "bfloat16" in response.json()["error"]["message"]


@in_float16
def test_a_huge_push_in_float16_harms_no_neighbour(served):
    plans = [push(0, alpha=40_000), push(1)]
    _, calm = side_by_side(served, lambda plan: served.run(PROMPT, plan, count=24), plans)
    alone = served.run(PROMPT, plans[1], count=24)["choices"][0]["logprobs"]["token_logprobs"]
    assert calm["logprobs"]["token_logprobs"] == pytest.approx(alone, abs=0.02)


@pytest.mark.parametrize(
    "served", [on("gpu", family, "bfloat16") for family in ("llama", "gemma2")], indirect=True
)
def test_a_mixed_bfloat16_batch_on_flash_attention_follows_the_reference(served):
    assert "FLASH_ATTN attention backend" in served.log.read_text()
    removal = [{"direction": name, "op": "orthogonalize"} for name in ("known", "unknown")]

    def run(seed):
        plan = [[], push(seed, alpha=12), removal][seed % 3]
        return served.run(prompt_of(20, seed), plan, 12, return_token_ids=True)

    choices = side_by_side(served, run, range(12), sharing=0.5)
    moved = [
        served.check_roughly(prompt_of(20, i), choice, BFLOAT16) for i, choice in enumerate(choices)
    ]
    assert min(max(moved[1::3]), max(moved[2::3])) > 2 * BFLOAT16
