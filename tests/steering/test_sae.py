"""Latents must equal sae-lens's own, from files in each published format."""

import json

import numpy as np
import pytest
import sae_lens
import torch
from safetensors.torch import load_file, save_file

from knowsteer.artifacts.sae import Sae
from knowsteer.artifacts.sae_loading import load_sae
from knowsteer.models.shape import ModelShape
from knowsteer_common.errors import KnowsteerError
from support import tiny

SHAPE = ModelShape(model_type="llama", n_layers=3, d_model=tiny.D_MODEL)
STREAM = torch.randn(20, tiny.D_MODEL, generator=torch.Generator().manual_seed(0)) * 2 + 0.5


def assert_same(ours, expected, stream=STREAM):
    assert 0 < (expected > 0).float().mean() < 0.9
    torch.testing.assert_close(ours.encode(stream), expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(
        ours.encode(stream, [5, 2]), expected[:, [5, 2]], atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("kind", ["Standard", "JumpReLU", "TopK"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"apply_b_dec_to_input": False},
        {"normalize_activations": "layer_norm"},
        {"normalize_activations": "constant_norm_rescale"},
    ],
    ids=str,
)
def test_latents_equal_sae_lens(tmp_path, kind, settings):
    original = tiny.sae(kind, **settings)
    original.save_model(tmp_path)
    load_sae(str(tmp_path), SHAPE).save(tmp_path / "for the worker")
    assert_same(Sae.load(tmp_path / "for the worker"), original.encode(STREAM))


def test_topk_rescaled_by_decoder_norm(tmp_path):
    original = tiny.sae("TopK", rescale_acts_by_decoder_norm=True)
    original.save_model(tmp_path)
    ours, latents = load_sae(str(tmp_path), SHAPE), original.encode(STREAM)
    assert_same(ours, latents)
    torch.testing.assert_close(latents @ ours.decoder + original.b_dec, original.decode(latents))


def test_an_input_scale_is_folded_in_and_never_guessed(tmp_path):
    original = tiny.sae("Standard", normalize_activations="expected_average_only_in")
    original.save_model(tmp_path)
    with pytest.raises(KnowsteerError, match="scale is not stored"):
        load_sae(str(tmp_path), SHAPE)
    (tmp_path / "activation_scaler.json").write_text(json.dumps({"scaling_factor": 0.25}))
    assert_same(load_sae(str(tmp_path), SHAPE), original.encode(STREAM * 0.25))


TRAINED = {
    "Standard": {},
    "JumpReLU": {},
    "TopK": {"k": 6},
    "BatchTopK": {"k": 6},
    "MatryoshkaBatchTopK": {"k": 6, "matryoshka_widths": [16, tiny.N_LATENTS]},
}


@pytest.mark.parametrize("kind", TRAINED)
@pytest.mark.parametrize("scale", [None, 0.25])
def test_a_training_checkpoint_equals_what_sae_lens_exports_from_it(tmp_path, kind, scale):
    norm = "expected_average_only_in" if scale else "none"
    training = tiny.sae(f"{kind}Training", normalize_activations=norm, **TRAINED[kind])
    if "BatchTopK" in kind:
        training.topk_threshold += 1.5
    training.save_model(tmp_path / "checkpoint")
    scaler = tmp_path / "checkpoint" / "activation_scaler.json"
    scaler.write_text(json.dumps({"scaling_factor": scale}))
    if scale:
        training.fold_activation_norm_scaling_factor(scale)
    training.save_inference_model(tmp_path / "exported")
    exported = sae_lens.SAE.load_from_disk(tmp_path / "exported")

    ours = load_sae(str(tmp_path / "checkpoint"), SHAPE)
    assert_same(ours, exported.encode(STREAM).detach())
    torch.testing.assert_close(ours.decoder, exported.W_dec.detach())
    assert ours.separable == (kind != "TopK")


def test_an_older_jumprelu_checkpoint_holds_the_logarithm_of_its_threshold(tmp_path):
    training = tiny.sae("JumpReLUTraining")
    path, _ = training.save_model(tmp_path)
    weights = {name: each.clone() for name, each in load_file(path).items()}
    weights["log_threshold"] = weights.pop("threshold").log()
    save_file(weights, path)
    assert_same(load_sae(str(tmp_path), SHAPE), training.encode(STREAM))


def test_an_architecture_that_sae_lens_lacks_is_named(tmp_path):
    _, config = tiny.sae("Standard").save_model(tmp_path)
    config.write_text(json.dumps(json.loads(config.read_text()) | {"architecture": "novel"}))
    with pytest.raises(KnowsteerError, match="'novel' is missing or unknown"):
        load_sae(str(tmp_path), SHAPE)


def test_an_sae_of_a_centred_stream_sees_a_centred_stream(tmp_path):
    original = tiny.sae("Standard")
    original.cfg.metadata.model_from_pretrained_kwargs = {"center_writing_weights": True}
    original.save_model(tmp_path)
    with pytest.warns(UserWarning, match="model_from_pretrained_kwargs"):
        ours = load_sae(str(tmp_path), SHAPE)
    assert_same(ours, original.encode(STREAM - STREAM.mean(-1, keepdim=True)))


def gemma_scope(path, d_model, n_latents):
    """Write a params.npz. Returns the encoder as the Gemma Scope report defines it."""
    rng = np.random.default_rng(0)
    shapes = {
        "W_enc": (d_model, n_latents),
        "W_dec": (n_latents, d_model),
        "b_enc": n_latents,
        "b_dec": d_model,
    }
    arrays = {name: rng.standard_normal(shape, np.float32) / 50 for name, shape in shapes.items()}
    arrays["threshold"] = rng.random(n_latents, np.float32) / 10
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez(path, **arrays)

    def encode(stream):
        pre = stream.numpy() @ arrays["W_enc"] + arrays["b_enc"]
        return torch.tensor(pre * (pre > arrays["threshold"]))

    return encode


@pytest.mark.parametrize(
    ("file", "source"),
    [
        ("a/params.npz", "a@2"),
        ("a/params.npz", "a/params.npz@2"),
        ("layer_2/width_16k/average_l0_82/params.npz", "layer_2/width_16k/average_l0_82"),
    ],
)
def test_gemma_scope_from_a_file(tmp_path, file, source):
    encode = gemma_scope(tmp_path / file, tiny.D_MODEL, 32)
    ours = load_sae(f"{tmp_path}/{source}", SHAPE)
    assert ours.layer == 2
    assert_same(ours, encode(STREAM))


def test_by_release_and_id(tmp_path, monkeypatch):
    """sae-lens's own directory and loader run. Only the download is replaced."""
    encode, asked = gemma_scope(tmp_path / "params.npz", 2304, 16384), []

    def download(repo_id, filename, subfolder, **_):
        asked.append((repo_id, subfolder))
        return tmp_path / filename

    monkeypatch.setattr("sae_lens.loading.pretrained_sae_loaders.hf_hub_download", download)
    shape = ModelShape(model_type="gemma2", n_layers=26, d_model=2304)
    ours = load_sae("gemma-scope-2b-pt-res:layer_14/width_16k/average_l0_84", shape)
    (tmp_path / "params.npz").unlink()
    assert asked == [("google/gemma-scope-2b-pt-res", "layer_14/width_16k/average_l0_84")]
    assert ours.layer == 14
    stream = torch.randn(1, 2304, generator=torch.Generator().manual_seed(0))
    assert_same(ours, encode(stream), stream)


@pytest.mark.parametrize(
    ("hook", "layer"),
    [("blocks.1.hook_resid_post", 1), ("blocks.2.hook_resid_pre", 1), ("model.layers.2", 2)],
)
def test_a_layer_is_the_output_of_a_block(tmp_path, hook, layer):
    tiny.sae("Standard", hook).save_model(tmp_path)
    assert load_sae(str(tmp_path), SHAPE).layer == layer


@pytest.mark.parametrize(
    ("kind", "hook", "suffix", "words"),
    [
        ("Standard", "blocks.1.hook_mlp_out", "", "not the output of a block"),
        ("Standard", "blocks.1.hook_resid_post", "@2", "layer 1, not 2"),
        ("Standard", "blocks.3.hook_resid_post", "", "3 layers"),
        ("Standard", None, "", "PATH@LAYER"),
        ("Standard", None, "/missing", "no such file"),
        ("Gated", "blocks.1.hook_resid_post", "", "architecture is gated"),
    ],
)
def test_an_sae_that_does_not_fit_is_refused(tmp_path, kind, hook, suffix, words):
    tiny.sae(kind, hook).save_model(tmp_path)
    with pytest.raises(KnowsteerError, match=words):
        load_sae(f"{tmp_path}{suffix}", SHAPE)


def test_an_unknown_id_is_answered_with_valid_ones():
    with pytest.raises(KnowsteerError, match="Valid IDs"):
        load_sae("gemma-scope-2b-pt-res:layer_99", SHAPE)
