import copy

import numpy as np
import pytest
import torch

import knowsteer
from support import tiny
from support.reference import Reference
from support.served import close

STEERING = [
    {"direction": "unknown"},
    {"direction": "known", "op": "orthogonalize"},
    {"random": 3, "alpha": 4, "layers": [0], "at": "generated"},
    {"direction": "known"},
]
SPEC = {"steering": STEERING, "entities": ["Jaws"]}


@pytest.fixture
def setup(request, folder_of):
    family = getattr(request, "param", "llama")
    model, tokenizer = tiny.model(family), tiny.tokenizer(family)
    texts = [
        tokenizer.apply_chat_template(
            [{"role": "user", "content": text}], add_generation_prompt=True, tokenize=False
        )
        for text in ("Who directed the movie Jaws?", "Jaws, anyone")
    ]
    batch = tokenizer(
        texts, add_special_tokens=False, padding=True, padding_side="left", return_tensors="pt"
    )
    options = {"tokenizer": tokenizer, "profile": folder_of(family) / "profile"}
    return model, batch, options, Reference(tiny.model(family), tiny.profile(model.config))


@pytest.mark.parametrize("setup", tiny.FAMILIES, indirect=True)
@pytest.mark.parametrize("use_cache", [True, False])
def test_generate_on_a_padded_batch_matches_the_reference(setup, use_cache):
    model, batch, options, reference = setup
    with knowsteer.steer(model, SPEC, **options) as receipts:
        output = model.generate(
            **batch,
            max_new_tokens=4,
            use_cache=use_cache,
            eos_token_id=None,
            output_logits=True,
            return_dict_in_generate=True,
        )
    assert [len(receipt) for receipt in receipts] == [len(STEERING)] * 2
    for row, receipt in enumerate(receipts):
        tokens = output.sequences[row, (batch.attention_mask[row] == 0).sum() :].tolist()
        decode = options["tokenizer"].decode
        assert decode(tokens[: receipt[0]["start"] + 1]).endswith("Jaws")
        assert (
            decode(tokens[receipt[3]["start"] : receipt[3]["end"]]) == "<end>\n<start>assistant\n"
        )
        logprobs = torch.stack(output.logits)[:, row].log_softmax(-1)
        torch.testing.assert_close(
            logprobs, reference.run(tokens[:-1], receipt).logprobs[-4:], atol=1e-3, rtol=0
        )


def test_each_sample_of_a_prompt_is_steered_as_that_prompt(setup):
    model, batch, options, _ = setup
    with knowsteer.steer(model, SPEC, **options):
        greedy = model.generate(**batch, max_new_tokens=4)
        sampled = model.generate(
            **batch, max_new_tokens=4, do_sample=True, top_k=1, num_return_sequences=2
        )
    assert torch.equal(sampled, greedy.repeat_interleave(2, 0))
    assert (greedy != model.generate(**batch, max_new_tokens=4)).any(1).all()


def test_the_model_is_as_it_was_after_the_block(setup):
    model, batch, options, _ = setup
    before = model(**batch).logits
    with knowsteer.steer(model, {"direction": "known", "at": "all"}, **options):
        assert not torch.allclose(model(**batch).logits, before)
    assert torch.equal(model(**batch).logits, before)
    assert "generate" not in vars(model)


@pytest.mark.parametrize("setup", tiny.FAMILIES, indirect=True)
def test_hidden_states_and_ones_own_hooks_show_the_steering_on_every_call(setup):
    model, batch, _, _ = setup
    ids, push, seen = batch.input_ids[:1], torch.zeros(tiny.D_MODEL), []
    push[0] = 3
    blocks = model.base_model.h if model.config.model_type == "gpt2" else model.base_model.layers
    blocks[0].register_forward_hook(lambda _block, _inputs, output: seen.append(output))
    # Transformers adds its own hooks in the first call that asks for hidden states.
    with knowsteer.steer(model, {"vector": push.tolist(), "alpha": 3, "layers": [0]}):
        steered = [model(ids, output_hidden_states=True).hidden_states[1] for _ in range(2)]
        output = model.generate(
            ids, max_new_tokens=1, output_hidden_states=True, return_dict_in_generate=True
        )
    plain = model(ids, output_hidden_states=True).hidden_states[1]
    for each in (*steered, output.hidden_states[0][1], *seen[:3]):
        torch.testing.assert_close(each, plain + push)


def test_nested_blocks_steer_from_the_outside_in(setup):
    model, batch, _, _ = setup
    add, ablate = ({"random": 1, "layers": [0]} | op for op in ({"alpha": 9}, {"op": "ablate"}))

    def logits():
        options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
        return model.generate(**batch, **options).logits

    with knowsteer.steer(model, [add, ablate]):
        both = logits()
    with knowsteer.steer(model, add):
        outer = logits()
        with knowsteer.steer(model, ablate):
            torch.testing.assert_close(logits(), both, atol=1e-4, rtol=0)
        torch.testing.assert_close(logits(), outer)
    assert not torch.allclose(outer[0], both[0], atol=0.1)
    assert "generate" not in vars(model)


def test_a_latent_steers_from_an_sae_folder(setup, folder_of):
    model, batch, _, reference = setup
    item = {"sae": "jump", "latent": 3, "op": "clamp", "value": 5}
    with knowsteer.steer(model, [item], saes={"jump": folder_of("llama") / "jump"}) as receipts:
        logprobs = model(batch.input_ids[:1]).logits[0].log_softmax(-1)
    expected = reference.run(batch.input_ids[0].tolist(), receipts[0]).logprobs
    torch.testing.assert_close(logprobs, expected, atol=1e-3, rtol=0)


def test_a_bad_item_fails_on_entry(setup):
    model, _, options, _ = setup
    with pytest.raises(knowsteer.KnowsteerError, match="Valid directions"):
        knowsteer.steer(model, [{"direction": "nope"}], **options).__enter__()


SCORES = ["known", "epistemic", "entropy", "jump/7", "jump/top:2"]


def check_scores(reference, results, row, tokens):
    run, n_prompt = reference.run(tokens, results[row]), results[row][0]["end"]
    for position, (_, entry) in enumerate(zip(tokens, results.scores[row], strict=True)):
        for name in SCORES:
            assert close(entry[name], reference.score(name, run, position)), (name, position)
    (entity,), risk = (results.knowledge[row][key] for key in ("entities", "risk"))
    assert close(risk, reference.score("risk", run, n_prompt - 1))
    assert close(entity["keen"], reference.score("keen", run, results[row][0]["start"]))


@pytest.mark.parametrize("setup", ["llama", "gemma2", "gpt2"], indirect=True)
@pytest.mark.parametrize("use_cache", [True, False])
def test_the_scores_of_generated_text_match_the_reference(setup, use_cache):
    model, batch, options, reference = setup
    saes = {"jump": tiny.saes()["jump"]}
    with knowsteer.steer(model, SPEC | {"scores": SCORES}, saes=saes, **options) as results:
        output = model.generate(**batch, max_new_tokens=3, use_cache=use_cache, eos_token_id=None)
    for row, mask in enumerate(batch.attention_mask):
        check_scores(reference, results, row, output[row, (mask == 0).sum() : -1].tolist())
    assert type(copy.deepcopy(results)) is list


def test_a_forward_pass_with_gradients_and_right_padding_is_scored(setup):
    model, batch, options, reference = setup
    rows = [ids[mask.bool()].tolist() for ids, mask in zip(*batch.values(), strict=True)]
    padded = options["tokenizer"].pad(
        {"input_ids": rows}, padding_side="right", return_tensors="pt"
    )
    saes = {"jump": tiny.saes()["jump"]}
    with knowsteer.steer(model, SPEC | {"scores": SCORES}, saes=saes, **options) as results:
        logits = model.requires_grad_()(**padded, logits_to_keep=2).logits
    assert logits.shape[1] == 2
    logits.sum().backward()
    for row, tokens in enumerate(rows):
        check_scores(reference, results, row, tokens)


def test_what_cannot_be_scored_is_refused(setup):
    model, batch, options, _ = setup
    with knowsteer.steer(model, {"scores": True}, **options) as results:
        model(**batch)
        assert results.scores[0][1].keys() == {"index", "token", "known", "unknown", "epistemic"}
        with pytest.raises(knowsteer.KnowsteerError, match="Beam search"):
            model.generate(**batch, num_beams=2, max_new_tokens=2)
    with knowsteer.steer(model, [], **options) as results:
        model(**batch)
    with pytest.raises(knowsteer.KnowsteerError, match="Nothing was read"):
        _ = results.scores
    with pytest.raises(knowsteer.KnowsteerError, match="Only the server"):
        knowsteer.steer(model, {"claims": True}, **options).__enter__()


def test_tensors_and_arrays_steer_as_lists_and_numbers_do(setup):
    model, batch, _, _ = setup
    vector = torch.arange(tiny.D_MODEL) % 5 - 2.0

    def logits(vector, alpha, layers):
        with knowsteer.steer(model, {"vector": vector, "alpha": alpha, "layers": layers}):
            return model(**batch).logits

    expected = logits(vector.tolist(), 3, [0, 1])
    for given in (
        (vector.numpy(), np.float32(3), np.arange(2)),
        (vector.bfloat16()[None], torch.tensor(3.0), range(2)),
        (torch.nn.Parameter(vector), 3, (np.int64(0), 1)),
    ):
        assert torch.equal(logits(*given), expected)
    with pytest.raises(knowsteer.KnowsteerError, match="vector"):
        logits(vector.repeat(2, 1), 3, [0])


def test_a_sae_lens_object_is_left_as_it_was(setup):
    model, batch, _, reference = setup
    sae, item = tiny.sae("JumpReLU"), {"sae": "jump", "latent": 3, "op": "clamp", "value": 5}
    with knowsteer.steer(model, item, saes={"jump": sae.requires_grad_()}) as receipts:
        logprobs = model(batch.input_ids[:1]).logits[0].log_softmax(-1)
    expected = reference.run(batch.input_ids[0].tolist(), receipts[0]).logprobs
    torch.testing.assert_close(logprobs, expected, atol=1e-3, rtol=0)
    torch.testing.assert_close(sae.state_dict(), tiny.saes()["jump"].state_dict())
    with pytest.raises(knowsteer.KnowsteerError, match="or a sae-lens SAE"):
        knowsteer.steer(model, item, saes={"jump": sae.W_dec}).__enter__()


@pytest.mark.parametrize("setup", ["llama", "gemma2", "gpt2"], indirect=True)
def test_each_prompt_decides_a_condition_on_its_own_unsteered_message(setup):
    model, batch, options, reference = setup
    tokenizer, values = options["tokenizer"], []
    prompts = [ids[mask.bool()].tolist() for ids, mask in zip(*batch.values(), strict=True)]
    for tokens, text in zip(prompts, ("Who directed the movie Jaws?", "Jaws, anyone"), strict=True):
        end = len(tokens) - len(tokenizer.tokenize("<end>\n<start>assistant\n"))
        own, run = range(end - len(tokenizer.tokenize(text)), end), reference.run(tokens)
        values.append(max(reference.score("unknown_latent", run, at) for at in own))
    assert abs(values[0] - values[1]) > 0.02
    when = {"score": "unknown_latent", "above": sum(values) / 2}
    always, item = ({"random": seed, "alpha": 5, "layers": [0]} for seed in (1, 2))
    with (
        knowsteer.steer(model, always, **options) as outer,
        knowsteer.steer(model, item | {"when": when}, **options) as receipts,
    ):
        output = model.generate(
            **batch, max_new_tokens=1, output_logits=True, return_dict_in_generate=True
        )
    for row, (step,) in enumerate(receipts):
        assert close(step["when"], when | {"value": values[row]})
        assert step["applied"] == (values[row] == max(values))
        expected = reference.run(prompts[row], outer[row] + [step] * step["applied"]).logprobs[-1]
        torch.testing.assert_close(
            output.logits[0][row].log_softmax(-1), expected, atol=1e-3, rtol=0
        )
