"""The stages, in the order in which they run."""

from knowsteer.calibrate.stages import (
    claims,
    dose,
    epistemic,
    guard,
    keen,
    label,
    latents,
    names,
    recognition,
    refusal,
    uncertainty,
)

STAGES = [
    each.STAGE
    for each in (
        label,
        latents,
        dose,
        refusal,
        recognition,
        names,
        uncertainty,
        guard,
        claims,
        keen,
        epistemic,
    )
]
