"""The tiny Llama, wired to give one fixed reply, or to keep to a few words."""

from itertools import pairwise

import torch

from support import tiny


def save(folder, *words):
    """After a prompt, or an unfinished answer, it says these one-token words and stops.

    Elsewhere it is as random as before, and its stream still tells one prompt from another.
    """
    model, tokenizer = tiny.model("llama"), tiny.tokenizer("llama")
    embedding = model.model.embed_tokens.weight
    model.lm_head.weight = head = torch.nn.Parameter(embedding.clone(), requires_grad=False)
    model.config.tie_word_embeddings = False
    script = [*words, tiny.EOS]
    cues = [("\n", script[0]), (" is", script[0]), *pairwise(script)]
    for axis, (cue, word) in enumerate(cues):
        (before,), (after,) = tokenizer.encode(cue), tokenizer.encode(word)
        embedding[before, axis] += 22
        head[after, axis] += 2.6 / model.model.norm.weight[axis]
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def talker(words):
    """It says only these one-token words, in an order that depends on all before them."""
    model, tokenizer = tiny.model("llama"), tiny.tokenizer("llama")
    embedding = model.model.embed_tokens.weight
    model.lm_head.weight = head = torch.nn.Parameter(embedding.clone(), requires_grad=False)
    model.config.tie_word_embeddings = False
    embedding[:, 0], head[:, 0] = 20, 0
    for word in words:
        (token,) = tokenizer.encode(word)
        head[token] *= 0.4
        head[token, 0] = 12 / model.model.norm.weight[0]
    return model
