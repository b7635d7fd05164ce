"""The three ways to orthogonalize agree. Editing at load is covered in tests/server."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import knowsteer
from knowsteer_server.cli import main
from support import tiny
from support.reference import Reference, edited

TOKENS = torch.arange(20, 40)[None]


def checkpoint(folder, out, *arguments):
    main(
        [
            "orthogonalize",
            str(folder),
            f"--profile={folder / 'profile'}",
            f"--out={out}",
            *arguments,
        ]
    )
    return AutoModelForCausalLM.from_pretrained(out, attn_implementation="eager").requires_grad_(
        False
    )


@pytest.mark.parametrize("family", ["llama", "qwen2", "gemma2", "gpt2"])
@pytest.mark.parametrize(("suffix", "layers"), [("", "all"), ("@1-2", [1, 2])])
def test_a_checkpoint_equals_the_per_request_op(folder_of, tmp_path, family, suffix, layers):
    names, folder, model = ("known", "unknown"), folder_of(family), tiny.model(family)
    written = checkpoint(folder, tmp_path, *(f"--direction={name}{suffix}" for name in names))
    items = [{"direction": name, "op": "orthogonalize", "layers": layers} for name in names]
    with knowsteer.steer(model, items, profile=folder / "profile"):
        per_request = model(TOKENS).logits
    torch.testing.assert_close(written(TOKENS).logits, per_request, atol=2e-4, rtol=0)
    assert not torch.allclose(model(TOKENS).logits, per_request, atol=0.01)
    assert torch.equal(written.lm_head.weight, model.lm_head.weight)
    assert AutoTokenizer.from_pretrained(tmp_path).chat_template


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
def test_the_direction_leaves_the_stream_at_every_layer(folder_of, tmp_path, family):
    model = checkpoint(folder_of(family), tmp_path, "--direction=unknown")
    reference = Reference(model, tiny.profile(model.config))
    along = torch.stack(reference.run(TOKENS[0].tolist()).streams) @ reference.vector(
        {"direction": "unknown"}
    )
    assert along.abs().max() < 1e-4


def test_as_published_is_the_papers_edit_which_gemmas_post_norms_partly_undo(folder_of, tmp_path):
    model = checkpoint(folder_of("gemma2"), tmp_path, "--direction=unknown", "--as-published")
    reference = Reference(model, tiny.profile(model.config))
    vector = reference.vector({"direction": "unknown"})
    paper = edited(tiny.model("gemma2"), [(vector, range(tiny.N_LAYERS))], as_published=True)
    torch.testing.assert_close(model(TOKENS).logits, paper(TOKENS).logits, atol=2e-4, rtol=0)
    assert (reference.run(TOKENS[0].tolist()).streams[-1] @ vector).abs().max() > 0.1


def test_a_latent_can_be_removed(folder_of, tmp_path):
    folder = folder_of("llama")
    model = checkpoint(folder, tmp_path, f"--sae=jump={folder / 'jump'}", "--direction=jump/3")
    along = model.model.embed_tokens.weight @ tiny.saes()["jump"].W_dec[3]
    assert along.abs().max() < 1e-5


@pytest.mark.parametrize(
    ("family", "direction", "words"),
    [
        ("llama", "unknown@2-1", "Cannot read"),
        ("llama", "unknown@1-3", "no layer 3"),
        ("llama", "nope", "Valid directions"),
        ("qwen3_moe", "unknown", "mixture of experts"),
    ],
)
def test_an_impossible_edit_writes_nothing(folder_of, tmp_path, family, direction, words):
    with pytest.raises(SystemExit, match=words):
        checkpoint(folder_of(family), tmp_path, f"--direction={direction}")
    assert not any(tmp_path.iterdir())


def test_a_folder_with_files_is_never_overwritten(folder_of):
    with pytest.raises(SystemExit, match="not an empty folder"):
        checkpoint(folder_of("llama"), folder_of("llama"), "--direction=unknown")
