"""Users' own vectors, in each format."""

import json

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import knowsteer
from knowsteer.artifacts.catalog import open_catalog
from knowsteer.artifacts.vectors import load_vectors
from knowsteer_common.errors import KnowsteerError
from knowsteer_server import cli
from support import servers, tiny
from support.served import MODEL, QUESTION, Served

LLAMA = tiny.model("llama")
SHAPE = tiny.profile(LLAMA.config).manifest.shape
A, B = np.random.default_rng(0).integers(-8, 8, (2, tiny.D_MODEL)).astype(np.float32) / 8
IDS = torch.tensor([[5, 6, 7, 8]])


def write(path, arrays, **metadata):
    if path.suffix.lower() == ".gguf":  # As repeng does.
        writer = gguf.GGUFWriter(path, "controlvector")
        writer.add_string("controlvector.model_hint", "llama")
        writer.add_uint32("controlvector.layer_count", len(arrays))
        for key, value in metadata.items():
            writer.add_key_value(f"glp.{key}", value, gguf.GGUFValueType.get_type(value))
        for name, array in arrays.items():
            writer.add_tensor(name, array)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
    elif path.suffix == ".safetensors":
        tensors = {name: torch.tensor(array).bfloat16() for name, array in arrays.items()}
        save_file(tensors, path, {key: str(value) for key, value in metadata.items()})
    else:
        text = json.dumps({name: array.tolist() for name, array in arrays.items()} | metadata)
        path.write_text(text, "utf-8-sig")


def logits_with(shifts):
    blocks = LLAMA.model.layers
    hooks = [
        blocks[layer].register_forward_hook(lambda _m, _i, x, v=vector: x + torch.tensor(v))
        for layer, vector in shifts.items()
    ]
    logits = LLAMA(IDS).logits
    for hook in hooks:
        hook.remove()
    return logits


@pytest.mark.parametrize("suffix", [".gguf", ".GGUF", ".safetensors", ".json"])
@pytest.mark.parametrize(
    ("item", "shifts"),
    [
        ({}, {1: A, 2: B}),
        ({"strength": -2}, {1: -2 * A, 2: -2 * B}),
        ({"layers": [2], "alpha": 3}, {2: 3 * B / np.linalg.norm(B)}),
    ],
)
def test_direction_n_is_added_after_block_n(tmp_path, suffix, item, shifts):
    write(tmp_path / f"calm{suffix}", {"direction.2": B, "direction.0": 0 * A, "direction.1": A})
    with knowsteer.steer(LLAMA, {"direction": "calm", **item}, directions=tmp_path):
        steered = LLAMA(IDS).logits
    torch.testing.assert_close(steered, logits_with(shifts), atol=1e-4, rtol=0)


GLP = {"spec_version": 1, "hook_point": "residual_stream_post_layer", "alpha_default": 1.0}


@pytest.mark.parametrize("size", [{}, {"strength": -1}, {"op": "add", "alpha": 2}])
def test_a_vector_made_to_be_projected_out_is_never_added(tmp_path, size):
    write(tmp_path / "a.gguf", {"direction.1": A}, mode="project", **GLP)
    with pytest.raises(KnowsteerError, match=r'project it out.*"op": "ablate"'):
        knowsteer.steer(LLAMA, {"direction": "a", **size}, directions=tmp_path).__enter__()


def test_a_glp_file_is_applied_as_its_mode_says(tmp_path, caplog):
    arrays = {"direction.0": A, "direction.1": B}
    write(tmp_path / "out.gguf", arrays, mode="project", **GLP)
    write(tmp_path / "in.gguf", arrays, mode="add", **GLP)
    with knowsteer.steer(LLAMA, {"direction": "in"}, directions=tmp_path):
        added = LLAMA(IDS).logits
    torch.testing.assert_close(added, logits_with({0: A, 1: B}), atol=1e-4, rtol=0)
    with knowsteer.steer(LLAMA, {"direction": "out", "op": "ablate"}, directions=tmp_path):
        _, first, second, _ = LLAMA(IDS, output_hidden_states=True).hidden_states
    assert (first @ torch.tensor(A)).abs().max() < 1e-4 < (first @ torch.tensor(B)).abs().min()
    assert (second @ torch.tensor(B)).abs().max() < 1e-4
    assert not caplog.text

    write(tmp_path / "out.gguf", arrays, mode="project", alpha_default=4.0)
    load_vectors(tmp_path, SHAPE)
    assert "alpha_default of 4" in caplog.text


@pytest.mark.parametrize(
    ("key", "value"),
    [("mode", "multiply"), ("hook_point", "ffn_out_pre_residual"), ("spec_version", 2)],
)
def test_a_glp_file_that_means_something_else_is_refused(tmp_path, key, value):
    write(tmp_path / "a.gguf", {"direction.1": A}, **GLP | {"mode": "project", key: value})
    with pytest.raises(KnowsteerError, match=f"its glp.{key} is '{value}'. Supported"):
        load_vectors(tmp_path, SHAPE)


@pytest.mark.parametrize("suffix", [".safetensors", ".json"])
def test_one_vector_takes_a_layer_a_dose_and_a_position(tmp_path, suffix):
    write(tmp_path / f"a{suffix}", {"vector": A}, layer=1, dose=3, at="prompt")
    (tmp_path / "b.json").write_text(json.dumps([B.tolist()]))
    (tmp_path / "README.md").write_text("Mine.")
    directions, _ = load_vectors(tmp_path, SHAPE)
    assert {name: each.describe() for name, each in directions.items()} == {
        "a": {"layer": 1, "dose": 3, "at": "prompt"},
        "b": {"dose": pytest.approx(np.linalg.norm(B)), "at": "all"},
    }


@pytest.mark.parametrize(
    ("name", "contents", "words"),
    [
        ("a.json", {"vector": A[:3]}, "needs 64 numbers"),
        ("a.json", {"vector": 0 * A}, "all zeros"),
        ("a.json", {"1": A, "direction.1": B}, "one for each|one named"),
        ("a.json", {"vectr": A}, "unknown key 'vectr'"),
        ("a.json", '["a"]', "needs 64 numbers"),
        ("a.json", "[1, [2]]", "a.json"),
        ("a.json", "", "a.json"),
        ("a.safetensors", {"x": A * np.nan}, "finite"),
        ("a.safetensors", {"x": A, "y": B}, "got x, y"),
        ("a.safetensors", "cut", "a.safetensors"),
        ("a.gguf", {"direction.3": A}, "0 to 2"),
        ("a.gguf", {"token_embd.weight": A}, "not a control vector"),
        ("a.gguf", "GGUF", "a.gguf"),
        ("a.pt", "", "save it as"),
        ("a b.json", {"vector": A}, "letters, digits"),
        ("unknown.json", {"vector": A}, "already has unknown"),
        ("presets.json", '{"p": [{"direction": "a", "op": "x"}]}', r"p\[0\].op"),
        ("a.txt", "", "has no file"),
    ],
)
def test_a_bad_file_gives_one_line(folder_of, tmp_path, name, contents, words):
    path = tmp_path / name
    path.write_text(contents) if isinstance(contents, str) else write(path, contents)
    with pytest.raises(KnowsteerError, match=words) as caught:
        open_catalog("", LLAMA.config, folder_of("llama") / "profile", {}, tmp_path)
    assert "\n" not in str(caught.value)


def test_a_control_vector_serves_as_a_preset_and_as_a_weight_edit(folder_of, tmp_path):
    write(tmp_path / "calm.gguf", {"direction.1": A, "direction.2": B})
    (tmp_path / "presets.json").write_text('{"soft": [{"direction": "calm", "layers": [0]}]}')
    folder, flag = str(folder_of("llama")), f"--directions={tmp_path}"
    with pytest.raises(SystemExit, match=r"'soft' cannot be used.*Valid layers: 1, 2"):
        cli.main(["serve", folder, "--engine=transformers", "--port=0", flag])

    (tmp_path / "presets.json").write_text('{"soft": [{"direction": "calm"}]}')
    settings = {"directions": tmp_path, "presets_only": True}
    with servers.in_thread(folder, flags=[f"--served-model-name={MODEL}"], **settings) as url:
        served = Served(url, "transformers", "llama", [])
        assert [each["layers"] for each in served.chat(model="tiny:soft").steering] == [[1], [2]]
        own = served.post(
            "/v1/chat/completions", messages=QUESTION, steering=[{"direction": "calm"}]
        )
        assert "only the presets" in own.text

    cli.main(["orthogonalize", folder, flag, "--direction=calm", f"--out={tmp_path / 'out'}"])
    edited = type(LLAMA).from_pretrained(tmp_path / "out")
    with knowsteer.steer(LLAMA, {"direction": "calm", "op": "orthogonalize"}, directions=tmp_path):
        torch.testing.assert_close(LLAMA(IDS).logits, edited(IDS).logits, atol=1e-3, rtol=0)
    assert (torch.tensor(B) @ edited.model.layers[2].mlp.down_proj.weight).abs().max() < 1e-5


def test_a_latents_strength_is_in_the_dose_of_the_profiles_sae(tmp_path):
    profile, item = tiny.profile(LLAMA.config), {"sae": "profile:1", "latent": 7}
    profile.save(tmp_path)
    with (
        pytest.raises(KnowsteerError, match="give alpha"),
        knowsteer.steer(LLAMA, item, profile=tmp_path),
    ):
        pass
    profile.manifest.saes["profile:1"] = profile.manifest.saes["profile:1"].model_copy(
        update={"dose": 3.0}
    )
    profile.save(tmp_path)
    with knowsteer.steer(LLAMA, [item, item | {"strength": -0.5}], profile=tmp_path) as receipts:
        LLAMA(IDS)
    assert [step["alpha"] for step in receipts[0]] == [3.0, -1.5]
