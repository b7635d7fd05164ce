"""SAEs as their makers publish them.

`stored_saes/sparsify` was written by eai-sparsify 1.3.3, from random weights. `expected` holds a
stream, with that library's own `encode` and `decode` of it.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from knowsteer.artifacts.sae_loading import load_sae
from knowsteer.models.shape import ModelShape
from knowsteer_common.errors import KnowsteerError
from support import tiny

SHAPE = ModelShape(model_type="llama", n_layers=3, d_model=tiny.D_MODEL)
SPARSIFY = Path(__file__).parent / "stored_saes" / "sparsify"
LOADERS = "sae_lens.loading.pretrained_sae_loaders"
GEMMA = "resid_post/layer_2_width_16k_l0_small"


def random(**shapes):
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}


def gemma_scope_2(folder, hook="model.layers.2.output"):
    d = tiny.D_MODEL
    state = random(w_enc=(d, 32), w_dec=(32, d), b_enc=32, b_dec=d, threshold=32)
    state["threshold"].abs_()
    folder.mkdir(parents=True)
    save_file(state, folder / "params.safetensors")
    if hook:
        config = {"hf_hook_point_in": hook, "architecture": "jump_relu", "model_name": "gemma-3"}
        (folder / "config.json").write_text(json.dumps(config))
    return state


def qwen_scope(path, d=tiny.D_MODEL, n=128):
    state = random(W_enc=(n, d), W_dec=(d, n), b_enc=n, b_dec=d)
    path.parent.mkdir(exist_ok=True)
    torch.save(state, path)
    return state


def same(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("source", ["layers.1", "layers.1/", "layers.1/sae.safetensors@1"])
def test_sparsify_equals_its_own_library(source):
    expected, ours = (
        load_file(SPARSIFY / "expected.safetensors"),
        load_sae(f"{SPARSIFY}/{source}", SHAPE),
    )
    assert ours.layer == 1
    same(latents := ours.encode(expected["stream"]), expected["latents"])
    same(latents @ ours.decoder + ours.decoder_bias, expected["rebuilt"])


@pytest.mark.parametrize(
    ("folder", "settings", "words"),
    [
        ("layers.1.mlp", {}, "not the output of a block"),
        ("embed_tokens", {}, "not the output of a block"),
        ("renamed", {}, "PATH@LAYER"),
        ("h.1", {"transcode": True}, "transcode"),
        ("h.1", {"skip_connection": True}, "skip_connection"),
        ("h.1", {"activation": "groupmax"}, "groupmax"),
        ("h.1", {"k": 17}, "k is 17"),
    ],
)
def test_a_sparsify_checkpoint_of_another_kind_is_refused(tmp_path, folder, settings, words):
    config = shutil.copytree(SPARSIFY / "layers.1", tmp_path / folder) / "cfg.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    with pytest.raises(KnowsteerError, match=words):
        load_sae(tmp_path / folder, SHAPE)


def test_a_repository_gives_only_the_files_of_the_one_sae(monkeypatch):
    from huggingface_hub.utils import filter_repo_objects

    wanted = ["layers.1/cfg.json", "layers.1/sae.safetensors"]
    others = ["layers.10/sae.safetensors", "layers.1/examples.safetensors"]

    def download(repository, allow_patterns):
        assert repository == "owner/saes"
        assert [*filter_repo_objects(wanted + others, allow_patterns=allow_patterns)] == wanted
        return SPARSIFY

    monkeypatch.setattr("knowsteer.artifacts.sae_loading.snapshot_download", download)
    assert load_sae("owner/saes:layers.1", SHAPE).k == 3


def test_gemma_scope_2_from_a_folder_equals_sae_lens_by_release(tmp_path, monkeypatch):
    folder = tmp_path / "resid_post/layer_13_width_16k_l0_small"
    state = gemma_scope_2(folder, "model.layers.13.output")
    monkeypatch.setattr(
        f"{LOADERS}.hf_hub_download",
        lambda repo_id, filename, subfolder="", **_: tmp_path / subfolder / filename,
    )
    shapes = {name: each.shape for name, each in state.items()}
    monkeypatch.setattr(f"{LOADERS}.get_safetensors_tensor_shapes", lambda *_: shapes)
    shape, stream = SHAPE.model_copy(update={"n_layers": 26}), random(x=(9, tiny.D_MODEL))["x"]
    pre = stream @ state["w_enc"] + state["b_enc"]
    for source in (folder, f"gemma-scope-2-1b-it-res:{folder.name}"):
        ours = load_sae(source, shape)
        assert ours.layer == 13
        same(ours.encode(stream), pre * (pre > state["threshold"]))
        same(ours.decoder, state["w_dec"])


def test_gemma_scope_2_with_no_config_goes_by_its_path(tmp_path):
    gemma_scope_2(tmp_path / GEMMA, hook=None)
    assert load_sae(tmp_path / GEMMA / "params.safetensors", SHAPE).layer == 2


@pytest.mark.parametrize(
    ("folder", "hook"),
    [
        (GEMMA, "model.layers.2.post_feedforward_layernorm.output"),
        ("mlp_out_all/layer_2_width_16k_l0_small", None),
        ("gemma-scope-2b-pt-mlp/layer_2/width_16k/average_l0_80", None),
    ],
)
def test_gemma_scope_of_another_site_is_refused(tmp_path, folder, hook):
    gemma_scope_2(tmp_path / folder, hook)
    with pytest.raises(KnowsteerError, match="not the output of a block"):
        load_sae(f"{tmp_path / folder}@2", SHAPE)


def test_qwen_scope_from_a_file_equals_sae_lens_by_release(tmp_path, monkeypatch):
    path = tmp_path / "SAE-Res-Qwen3-1.7B-Base-W32K-L0_50" / "layer2.sae.pt"
    state, stream = qwen_scope(path), random(x=(9, tiny.D_MODEL))["x"]
    monkeypatch.setattr(f"{LOADERS}.hf_hub_download", lambda **_: path)
    sizes = {"d_in": tiny.D_MODEL, "d_sae": 128}
    monkeypatch.setattr("sae_lens.saes.sae.get_config_overrides", lambda *_: dict(sizes))
    pre = stream @ state["W_enc"].T + state["b_enc"]
    for source in (path, path.parent, "qwen-scope-3-1.7b-base-w32k-l50:layer2"):
        ours = load_sae(source, SHAPE)
        assert (ours.layer, ours.k) == (2, 50)
        same(ours.encode(stream), pre.relu() * (pre >= pre.topk(50).values[:, -1:]))
        same(ours.decoder, state["W_dec"].T)


def test_what_a_path_leaves_open_is_never_guessed(tmp_path):
    qwen_scope(tmp_path / "layer2.sae.pt")
    with pytest.raises(KnowsteerError, match="L0_50"):
        load_sae(tmp_path / "layer2.sae.pt", SHAPE)
    qwen_scope(tmp_path / "layer1.sae.pt")
    with pytest.raises(KnowsteerError, match="several SAEs"):
        load_sae(tmp_path, SHAPE)
    with pytest.raises(KnowsteerError, match="or the folder that holds it"):
        load_sae(SPARSIFY, SHAPE)


def test_a_pickle_that_holds_more_than_tensors_is_refused(tmp_path):
    (tmp_path / "L0_5").mkdir()
    torch.save({"W_enc": Path("a")}, tmp_path / "L0_5" / "layer1.sae.pt")
    with pytest.raises(KnowsteerError, match="Weights only"):
        load_sae(tmp_path / "L0_5", SHAPE)
