"""Where a larger model is surer of the next token than this one (Ahdritz et al., 2024)."""

from knowsteer.calibrate.engine.batch import Snippet
from knowsteer.models.text import pieces_of
from knowsteer.studies.lab import Lab, Result, rounded
from knowsteer_common.charts import Prose
from knowsteer_common.errors import KnowsteerError

_TEXT = (
    "The Eiffel Tower was built for the World's Fair of 1889, under the engineer Gustave "
    "Eiffel. It was the tallest structure in the world until the Chrysler Building was finished "
    "in 1930. The writer Guy de Maupassant is said to have disliked it. Marie Curie, who was "
    "born in Warsaw, came to the city two years after the fair, and later discovered polonium "
    "and radium. My neighbour went there last spring, and bought a small green umbrella."
)


def run(lab: Lab, *, reference: str | None = None, prompt: str = _TEXT) -> Result:
    fitted = lab.catalog.profile.manifest.provenance.get("reference", {})
    if not (reference := reference or fitted.get("model")):
        raise KnowsteerError("Give --reference, a larger model with the same tokenizer.")
    model, larger = lab.model, lab.model.reference(reference)
    tokens = lab.tokens_of(prompt, least=2)
    snippet = Snippet(tokens, list(range(len(tokens) - 1)))
    large = larger.capture("The reference", [snippet], [], predictions=True)[0].entropy
    larger.unload()
    (own,) = model.capture("The model", [snippet], [], predictions=True)
    small, guessed, chances = own.entropy, own.top_tokens, own.top_chances

    pieces, gaps = pieces_of(model.tokenizer, tokens), small - large
    spots = [
        {
            "after": "".join(pieces[: at + 1][-8:]),
            "token": pieces[at + 1],
            "entropy": rounded(small[at]),
            "reference_entropy": rounded(large[at]),
            "guesses": [
                {"token": model.tokenizer.decode([token]), "chance": rounded(chance)}
                for token, chance in zip(guessed[at, :3].tolist(), chances[at, :3], strict=True)
            ],
        }
        for at in gaps.argsort(descending=True)[:5].tolist()
    ]
    figures = {"reference": reference, "n": len(gaps), "mean_gap": rounded(gaps.mean())}
    title = "The model's entropy less the reference's before each token, in nats"
    text = Prose(title=title, tokens=pieces, values=[0, *rounded(gaps)], low=0.2, high=2.0)
    return figures | {"widest": spots}, [text]
