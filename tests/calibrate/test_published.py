"""The profiles that name published latents. The SAEs' real weights are never fetched here."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from knowsteer.artifacts.catalog import open_catalog
from knowsteer.artifacts.profile import BUNDLED, load_profile
from knowsteer.calibrate.activations import candidate_layers
from knowsteer.calibrate.stages.latents import published_saes
from knowsteer.scoring.scores import Scorer
from knowsteer_common.errors import KnowsteerError
from support import tiny

NAMES = ["gemma-2-2b-it", "gemma-2-9b-it", "llama-3.1-8b-instruct"]


def listed(source):
    from sae_lens.loading.pretrained_saes_directory import get_pretrained_saes_directory

    release, sae_id = source.split(":")
    entry = get_pretrained_saes_directory()[release]
    return entry.model.lower().rpartition("/")[2], entry.saes_map[sae_id].lower()


@pytest.mark.parametrize("name", NAMES)
def test_each_sae_is_in_sae_lenss_directory_at_the_layer_named(name):
    manifest = load_profile(BUNDLED / name).manifest
    layers = candidate_layers(manifest.shape.n_layers)
    sources = [(rows.layer, rows.source) for rows in manifest.saes.values()]
    for layer, source in [
        *sources,
        *zip(layers, published_saes(manifest.model, layers), strict=True),
    ]:
        model, path = listed(source)
        assert name.startswith(model)
        assert f"layer_{layer}/" in path or f"-l{layer}r-" in path


def test_gpt2s_saes_read_the_input_of_the_next_block():
    assert listed(*published_saes("gpt2", [10])) == ("gpt2-small", "blocks.11.hook_resid_pre")


def test_a_profile_fetches_its_sae_through_sae_lens_and_keeps_one_row(tmp_path, monkeypatch):
    """Llama Scope's real file layout, with a width of 64 in place of 4,096."""
    stored = json.loads((BUNDLED / NAMES[2] / "profile.json").read_text())
    stored["shape"]["d_model"] = tiny.D_MODEL
    (tmp_path / "profile.json").write_text(json.dumps(stored))
    save_file({}, tmp_path / "tensors.safetensors")
    decoder = torch.randn(
        tiny.D_MODEL, 32768, generator=torch.Generator().manual_seed(0)
    ).bfloat16()
    weights = {"decoder.weight": decoder, "encoder.weight": decoder.T.contiguous()}
    weights |= {"encoder.bias": torch.zeros(32768), "decoder.bias": torch.zeros(tiny.D_MODEL)}
    save_file(weights, tmp_path / "final.safetensors")

    def download(repo_id, filename, **_):
        if filename.endswith(".json"):
            settings = {"d_model": tiny.D_MODEL, "d_sae": 32768, "jump_relu_threshold": 0.3}
            settings["dataset_average_activation_norm"] = {"in": 8.0}
            settings["hook_point_in"] = f"blocks.{12 if 'L12R' in filename else 14}.hook_resid_post"
            (tmp_path / "hyperparams.json").write_text(json.dumps(settings))
        return tmp_path / filename.rpartition("/")[2]

    monkeypatch.setattr("sae_lens.loading.pretrained_sae_loaders.hf_hub_download", download)
    config = tiny.model("llama").config
    config.num_hidden_layers = 32
    catalog = open_catalog(stored["model"], config, tmp_path, {})
    assert np.corrcoef(catalog.vector("unknown"), decoder[:, 28509].float())[0, 1] > 0.999
    assert catalog.saes["profile:14"].encoder.shape == (1, tiny.D_MODEL)
    assert tuple(Scorer(None, catalog, False).latents) == (
        ("profile:12", 21306),
        ("profile:14", 28509),
    )


def test_with_no_network_a_model_still_serves_unless_its_profile_was_asked_for(monkeypatch, caplog):
    def offline(*_, **__):
        raise OSError("no network")

    monkeypatch.setattr("sae_lens.SAE.from_pretrained", offline)
    config = tiny.model("gemma2").config
    config.num_hidden_layers, config.hidden_size = 26, 2304
    assert not open_catalog("google/gemma-2-2b-it", config, None, {}).profile.manifest.directions
    assert "without the bundled profile" in caplog.text
    with pytest.raises(KnowsteerError, match="no network"):
        open_catalog("google/gemma-2-2b-it", config, "gemma-2-2b-it", {})
