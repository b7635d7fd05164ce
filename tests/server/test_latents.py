"""GET /v1/latents, and `knowsteer latents`."""

import json
from dataclasses import replace

import httpx
import pytest
import torch

from knowsteer.artifacts.profile import load_profile
from knowsteer_server.cli import main
from knowsteer_server.http.latents import BACKGROUND, LEAD_IN, is_nonsense
from support import servers, tiny
from support.reference import SAE_LAYERS
from support.served import TOLERANCE

TEXT = "Who directed the movie Jaws?"


def search(url, **query):
    return httpx.get(f"{url}/v1/latents", params=query, timeout=120)


def activations(server, name, text):
    """[tokens, latents], from sae-lens."""
    run = server.reference.run(server.tokenizer.encode(f"{LEAD_IN} {text}"))
    stream = run.streams[SAE_LAYERS[name]][len(server.tokenizer.encode(LEAD_IN)) :]
    return tiny.saes()[name].encode(stream)


@pytest.mark.parametrize("name", ["jump", "topk"])
def test_latents_are_ranked_by_their_firing_and_their_rarity(server, name):
    found = search(server.url, q=TEXT, sae=name, limit=5).json()["data"]
    fired, lengths = activations(server, name, TEXT), tiny.saes()[name].W_dec.norm(dim=1)
    counts = sum(activations(server, name, text).any(0).int() for text in BACKGROUND)
    merit = fired.sum(0) * lengths * torch.log((len(BACKGROUND) + 2) / (counts + 1))
    assert [each["latent"] for each in found] == merit.topk(5).indices.tolist()
    for each in found:
        peak = float(fired[:, each["latent"]].max())
        assert each["activation"] == pytest.approx(peak, abs=TOLERANCE)
        assert each["dose"] == pytest.approx(peak * float(lengths[each["latent"]]), abs=0.01)
        assert each["word"] in ("Who", "directed", "the", "movie", "Jaws", "?", " ")
        assert each["token"].strip() in each["word"]


@pytest.mark.parametrize(
    ("pieces", "nonsense"),
    [
        (" z|z|q|x", True),
        (" as|df|gh|,| q|w|erty|!", True),
        (" z|z|q|x| ships", False),
        (" harb|ours", False),
        (" un|believ|able", False),
        (" E|min|em", False),
        (" |1|9|8|4", False),
        (" д|о|м", False),  # noqa: RUF001
        (" ?|!", False),
    ],
)
def test_nonsense_is_what_the_tokenizer_cuts_into_letters(pieces, nonsense):
    assert is_nonsense(pieces.split("|")) == nonsense


def test_nonsense_finds_nothing(server):
    assert search(server.url, q="zzqx").json()["data"] == []


def test_a_latent_is_looked_up_by_its_name(server):
    empty = dict.fromkeys(["dose", "activation", "token", "word"]) | {"label": "", "examples": []}
    assert search(server.url, latent="jump/47").json()["data"] == [
        {"sae": "jump", "latent": 47} | empty
    ]


def test_every_latent_that_is_found_can_steer(server):
    found = search(server.url, q=TEXT, limit=100).json()["data"]
    assert {each["sae"] for each in found} == {"jump", "topk", "profile:1"}
    for each in {each["sae"]: each for each in found}.values():
        item = {"sae": each["sae"], "latent": each["latent"], "alpha": each["dose"]}
        server.check([5, 6, 7], server.run([5, 6, 7], [item], count=2)["choices"][0])


@pytest.mark.parametrize(
    ("query", "param"),
    [
        ({}, "q"),
        ({"q": "  "}, "q"),
        ({"q": "a" * 2001}, "q"),
        ({"q": "q z " * 400}, "q"),
        ({"q": "a", "limit": 0}, "limit"),
        ({"q": "a", "sae": "nope"}, "sae"),
        ({"q": "a", "latent": "jump/1"}, "latent"),
        ({"sae": "topk", "latent": "jump/1"}, "latent"),
        *(({"latent": x}, "latent") for x in ("7", "jump/48", "jump/-1", "nope/1", "profile:1/4")),
        ({"q": "a", "top": 3}, "top"),
    ],
)
def test_a_bad_query_is_refused(server, query, param):
    response = search(server.url, **query)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_the_command_shows_what_a_profile_says_of_its_latents(folder_of, tmp_path, capsys):
    profile = load_profile(folder_of("llama") / "profile")
    rows = profile.manifest.saes["profile:1"]
    described = {
        "dose": 2.5,
        "labels": [f"label {latent}" for latent in rows.latents],
        "examples": [[f"\x1b[2J\nexample {latent}"] for latent in rows.latents],
    }
    saes = {"profile:1": rows.model_copy(update=described)}
    replace(profile, manifest=profile.manifest.model_copy(update={"saes": saes})).save(tmp_path)
    with servers.in_thread(folder_of("llama"), profile=tmp_path, api_keys=["key"]) as url:
        assert search(url, q=TEXT).status_code == 401
        capsys.readouterr()
        main(["latents", TEXT, f"--url={url}", "--api-key=key", "--json"])
        found = json.loads(capsys.readouterr().out)
        main(["latents", TEXT, f"--url={url}", "--api-key=key", "--limit=1"])
        searched = capsys.readouterr().out
        main(["latents", "--latent=profile:1/20", f"--url={url}", "--api-key=key"])
    _, line, example = capsys.readouterr().out.splitlines()
    assert line.split() == ["profile:1/20", "2.5", "-", "-", "label", "20"]
    assert example.endswith("example 20")
    assert found
    for each in found:
        assert (each["label"], each["dose"]) == (f"label {each['latent']}", 2.5)
    _, line, example = searched.splitlines()
    assert line.split()[:2] == [f"profile:1/{found[0]['latent']}", "2.5"]
    assert example == f"    \N{REPLACEMENT CHARACTER}[2J example {found[0]['latent']}"


def test_a_server_with_no_sae_says_how_to_load_one(folder_of):
    with servers.in_thread(folder_of("llama")) as url, pytest.raises(SystemExit, match="--sae"):
        main(["latents", TEXT, f"--url={url}"])
