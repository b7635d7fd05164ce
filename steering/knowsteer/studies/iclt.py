"""One prompt's candidates in the In-Context Learning Test (Ahdritz et al., 2024)."""

from knowsteer.calibrate.stages.epistemic.iclt import HINT_TOKENS, as_document, hinted
from knowsteer.scoring.sensors import entropy
from knowsteer.studies.lab import Lab, Result, rounded
from knowsteer_common.charts import Bar, Bars


def run(lab: Lab, *, prompt: str = "The novel Wuthering Heights was written by") -> Result:
    model = lab.model
    tokens = lab.tokens_of(prompt, copies=2, spare=HINT_TOKENS + 4)
    (found,) = hinted(model, [as_document(model, tokens)])
    entropies = entropy(found.after).cpu()
    candidates = [
        {
            "token": model.tokenizer.decode(hint[:1]),
            "hint": model.text(hint),
            "before": rounded(found.before.softmax(-1)[hint[0]].item()),
            "after": rounded(logits.softmax(-1)[hint[0]].item()),
            "entropy_after": rounded(doubt),
        }
        for hint, logits, doubt in zip(found.hints, found.after, entropies, strict=True)
    ]
    figures = {
        "prompt": prompt,
        "entropy": rounded(entropy(found.before[None]).item()),
        "score": rounded(entropies.min()),
        "candidates": candidates,
    }
    bars = [
        Bar(group=repr(each["token"]), series=series, value=x, low=x, high=x)
        for each in candidates
        for series, x in (("no hint", each["before"]), ("its own hint", each["after"]))
    ]
    title = f"After {prompt[-60:]!r}. The score is {figures['score']:.2f} nats"
    return figures, [Bars(title=title, y_label="the candidate's chance", bars=bars)]
