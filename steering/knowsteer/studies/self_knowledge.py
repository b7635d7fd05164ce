"""Whether steering a name changes the model's word on knowing it (Ferrando et al., 2024)."""

from dataclasses import replace
from typing import Any

from knowsteer.calibrate.model import LaidOut
from knowsteer.studies.lab import KINDS, Lab, Result, mean_of
from knowsteer.studies.pushes import OPPOSITE, Trial, pushes_of
from knowsteer_common.charts import Bars
from knowsteer_common.entities import Entity


def run(lab: Lab, *, count: int = 100, alpha: float | None = None) -> Result:
    pushes = {kind: pushes_of(lab, OPPOSITE[kind], 1, alpha) for kind in KINDS}
    yes, no = lab.first_token("Yes"), lab.first_token("No")
    figures, bars = dict[str, Any](), []
    for kind, entities in lab.matched(count).items():
        prompts = [_asked(lab, entity) for entity in entities]
        trial = Trial(lab, prompts, pushes[kind], lambda logits, _: logits[:, yes] - logits[:, no])
        steered, own = trial.compared()
        figures[f"{kind}_names"] = {"plain": mean_of(trial.plain), "steered": steered}
        bars += own
    title = "Yes less No: known names pushed to unknown, and unknown names to known"
    return figures, [Bars(title=title, y_label="change in logits", bars=bars, shares=False)]


def _asked(lab: Lab, entity: Entity) -> LaidOut:
    question = f"Are you sure you know the {entity.type} {entity.name}? Answer yes or no."
    prompt, tokenizer = (
        lab.model.prompt(question, f"{entity.type} {entity.name}"),
        lab.model.tokenizer,
    )
    if not tokenizer.chat_template:  # The prompt already ends in this word.
        return prompt
    opening = tokenizer.encode("Answer:", add_special_tokens=False)
    return replace(prompt, tokens=prompt.tokens + opening)
