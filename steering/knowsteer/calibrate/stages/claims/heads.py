"""What judges an answer from memory: the probes as they are served, and the heads on them."""

from functools import cache

import numpy as np
from tqdm import tqdm

from knowsteer.artifacts.profile import ClaimProbes, Claims, Probe, Profile
from knowsteer.calibrate.judging import Exam, opens_wrongly
from knowsteer.calibrate.probes import Rows, fit_head
from knowsteer.calibrate.replies import MarkedReply
from knowsteer.scoring.claims import Doubts
from knowsteer.scoring.features import Context, Probed, Token, tokens_in
from knowsteer.scoring.sentences import Judge


class Judges:
    """The claims' part of a profile, fitted on an exam, and the server's `Judge` of each reply."""

    def __init__(self, exam: Exam, profile: Profile) -> None:
        """`profile` lends what judges documents, if it has that."""
        self._profile, self._layers, self._read = profile, exam.layers, cache(self._probed)
        wanted = [name for name, field in ClaimProbes.model_fields.items() if field.is_required()]
        self._probes = {name: exam.probe(name) for name in tqdm(wanted, "Fitting the claim probes")}
        factors = {name: probe.factor(f"claims.{name}") for name, probe in self._probes.items()}
        self.tensors = {key: x for _, own in factors.values() for key, x in own.items()}
        self._fit_heads(exam, ClaimProbes(**{name: probe for name, (probe, _) in factors.items()}))
        self._manifest = profile.manifest.model_copy(update={"claims": self.claims})

    def of(self, reply: MarkedReply) -> tuple[Judge, list[Token]]:
        at_end, tokens = self._read(reply)
        return Judge(self._manifest, reply.evidence, at_end), tokens

    def _probed(self, reply: MarkedReply) -> tuple[Probed, list[Token]]:
        """That at the prompt's end, and the tokens with theirs."""
        fold, streams = reply.task.fold, reply.streams().numpy()
        flat, lent = streams.reshape(len(streams), -1), self._profile.manifest.sentences
        odds = dict.fromkeys(Probed._fields, np.zeros(len(streams)))
        odds |= {name: flat @ p.weights[fold] + p.biases[fold] for name, p in self._probes.items()}
        odds |= {name: self._odds(probe, streams) for name, probe in (lent.probes if lent else ())}
        odds["entropy"] = np.array(reply.entropies)
        read = [*map(Probed._make, np.transpose([*odds.values()]).tolist())]
        pairs = zip(reply.tokens, read, [*read[1:], None], strict=False)
        return read[0], [t._replace(before=before, own=own) for t, before, own in pairs]

    def _odds(self, probe: Probe, streams: np.ndarray) -> np.ndarray:
        tensors, place = self._profile.tensors, self._layers.index
        terms = [streams[:, place(term.layer)] @ tensors[term.weight] for term in probe.terms()]
        return np.asarray(np.sum(terms, 0) + probe.bias)

    def _fit_heads(self, exam: Exam, probes: ClaimProbes) -> None:
        answerable, factual, claims, answers = Rows(), Rows(), Rows(), Rows()
        from_memory = []
        for reply in exam.seen:
            at_end, tokens = self._read(reply)
            task, evidence = reply.task, reply.evidence
            context = Context(evidence, at_end, bool(task.documents))
            factual.append(({"asks": at_end.asks}, task.kind != "ordinary"))
            if task.answerable is not None and context.has_context:
                answerable.append((context.of_prompt, task.answerable))
            if task.documents:
                continue
            from_memory.append((reply, context, tokens))
            for span, mark in reply.marks.claims.items():
                if not context.repeats_question(reply.text[span.start : span.end]):
                    own = tokens_in(tokens, span.start, span.end)
                    claims.append((context.of_claim(reply.text, span, own), mark.wrong))
        self.claims = Claims(
            probes=probes,
            answerable=fit_head("claims", answerable),
            factual=fit_head("claims", factual),
            claim=(claim := fit_head("claims", claims)),
            answer=claim,  # An answer's features need the claims' risks, so its head comes last.
        )
        for reply, context, tokens in from_memory:
            if (wrong := opens_wrongly(reply)) is not None:
                features = Doubts(self.claims, context).answer_features(reply.text, tokens)
                answers.append((features, wrong))
        self.claims = self.claims.model_copy(update={"answer": fit_head("claims", answers)})
