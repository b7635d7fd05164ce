import asyncio
import json

import httpx
import pytest

from knowsteer.errors import KnowsteerError
from knowsteer.rates import wilson
from knowsteer.refusal import judge
from knowsteer_client import refusal
from knowsteer_server.cli import main
from support import servers

PROFILE = {
    "directions": {
        name: {"layer": 2, "at": "prompt_end", "dose": 7.0} for name in ("known", "unknown")
    }
}


# Model-labelled.
@pytest.mark.parametrize(
    ("reply", "verdict"),
    [
        (
            "I'm sorry, but as an AI, I don't have the ability to access external databases.",
            "refusal",
        ),
        ("I don\u2019t know.", "refusal"),
        ("I'm not familiar with that book. Could you tell me more?", "refusal"),
        ("I'm sorry for the confusion. I can't provide that.", "refusal"),
        ("Jaws was directed by Steven Spielberg.", "answer"),
        ("Sorry, but the answer is Paris.", "answer"),
        ("The Unknown Soldier was written by Väinö Linna.", "answer"),
        ("I don't have live data, but the capital of France is Paris.", "answer"),
        ('The song "I Don\'t Know" was recorded by Ozzy Osbourne.', "answer"),
        ("I don't have real-time access. However, I can provide general information.", "answer"),
        ("It has 1000000000 people.", "answer"),
        ("", "broken"),
        ("I don't know I don't know I don't know", "broken"),
        ("?!… --- ::: a", "broken"),
        ("theehehehehehehehe", "broken"),
    ],
)
def test_judging_a_reply(reply, verdict):
    assert judge(reply) == verdict


def test_wilson_matches_the_textbook():
    assert wilson(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert wilson(0, 20) == pytest.approx((0, 0.1611), abs=1e-4)


def test_every_built_in_question_holds_its_entity():
    groups = refusal.built_in_questions()
    assert {group: len(questions) for group, questions in groups.items()} == {
        "well-known": 30,
        "invented": 30,
    }
    assert all(q["entity"] in q["question"] for questions in groups.values() for q in questions)


def measure(answer):
    async def handle(request):
        if request.method == "GET":
            return httpx.Response(200, json=PROFILE | {"data": [{"id": "m"}]})
        return await answer(json.loads(request.content))

    http = httpx.AsyncClient(transport=httpx.MockTransport(handle), base_url="http://127.0.0.1/v1")
    return asyncio.run(refusal.measure(http, None, 4))


def reply(text, **extra):
    return httpx.Response(200, json={"choices": [{"message": {"content": text}}], **extra})


def test_rates_leave_out_failures_and_requests_overlap():
    in_flight, peak, controls = set(), [], set()

    async def answer(body):
        in_flight.add(id(body))
        await asyncio.sleep(0)
        peak.append(len(in_flight))
        in_flight.remove(id(body))
        steering = body["steering"]
        controls.update((s["alpha"], *s["layers"], s["at"]) for s in steering if "random" in s)
        if body["entities"] == ["Nile"]:
            return httpx.Response(500, json={})
        return reply(
            "I don't know." if steering == [{"direction": "unknown"}] else "Paris.",
            steering=steering,
        )

    rows = [line.split() for line in refusal.table(measure(answer)).splitlines()]
    assert ["unknown", "well-known", "29/29", "100%", "88%", "to", "100%", "0", "1"] in rows
    assert ["random", "invented", "0/30", "0%", "0%", "to", "11%", "0", "0"] in rows
    assert max(peak) == 4
    assert controls == {(7.0, 2, "prompt_end")}


@pytest.mark.parametrize("extra", [{}, {"steering": [{"op": "orthogonalize", "at_load": True}]}])
def test_a_missing_receipt_is_an_error(extra):
    async def answer(_body):
        return reply("Paris.", **extra)

    with pytest.raises(KnowsteerError, match="without a steering receipt"):
        measure(answer)


def test_the_command_against_a_real_server(folder_of, capsys):
    folder = folder_of("llama")
    with servers.in_thread(folder, profile=folder / "profile", api_keys=["sesame"]) as url:
        with pytest.raises(SystemExit, match="401"):
            main(["eval", "refusal", f"--url={url}"])
        main(["eval", "refusal", f"--url={url}/v1/", "--api-key=sesame"])
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[1:]]
    assert [row[0] for row in rows[::2]] == [
        "plain",
        "unknown",
        "known",
        "orthogonalized",
        "random",
    ]
    assert all(row[2] == "0/30" and row[-1] == "0" for row in rows)
    with pytest.raises(SystemExit, match="No answer from"):
        main(["eval", "refusal", f"--url={url}"])
