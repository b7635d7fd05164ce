"""Labelling more names, until each type has enough of both labels to choose latents on."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence

from knowsteer.calibrate.labels import Asked, Labelled
from knowsteer.calibrate.stages.latents.separation import Groups
from knowsteer_common.entities import Entity

log = logging.getLogger(__name__)

_ROUND = 20  # Names for each type and label that is short.
_POOREST = 0.1  # A file that gives a label more seldom than this is not worth asking further.


def topped_up(
    label: Callable[[Sequence[Entity], Asked | None], list[Labelled]],
    entities: Sequence[Entity],
    files: Sequence[Sequence[Entity]],
    wanted: int,
) -> Groups:
    """`entities`, and more from `files` until each type has `wanted` of each label to choose on.

    Labels are costly, so each round asks only where a missing label has been most common. Nothing
    is spent on a type of which the model knows nearly all, or nearly none.
    """
    asked = {entity.name.casefold(): entity for entity in entities}
    labelled = label(entities, None)
    types, needed = Groups.of(labelled).types, {e.entity.type: e.attributes for e in labelled}
    while True:
        before = len(asked)
        seen = {each.entity.name: each for each in labelled if each.split != "test"}
        counts = Counter((each.entity.type, each.known) for each in seen.values())
        short = [(t, known) for t in types for known in (True, False) if counts[t, known] < wanted]
        for kind, known in short:
            offers = []
            for file in files:
                own = [e for e in file if e.type == kind and e.attributes.keys() >= {*needed[kind]}]
                hits = [seen[e.name].known == known for e in own if e.name in seen]
                left = [e for e in own if e.name.casefold() not in asked]
                if left and (rate := (sum(hits) + 1) / (len(hits) + 2)) >= _POOREST:
                    offers.append((rate, left[:_ROUND]))
            for entity in max(offers, key=lambda offer: offer[0])[1] if offers else ():
                asked.setdefault(entity.name.casefold(), entity)
        if not (more := [*asked.values()][before:]):
            break
        labelled += label(more, needed)
    for kind, known in short:
        log.warning(
            "The files give %d of the %d %s names of type %r that are wanted to choose latents on.",
            *(counts[kind, known], wanted, "known" if known else "unknown", kind),
        )
    return Groups.of(labelled, types)
