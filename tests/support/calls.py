"""Helping a random model through a tool call."""


def terse(served):
    """vLLM's grammar for a call allows white space without end, so these fields shun it."""
    tokenizer = served.tokenizer
    blanks = [token for token in range(len(tokenizer)) if tokenizer.decode([token]).isspace()]
    return {"logit_bias": dict.fromkeys(map(str, blanks), -100), "temperature": 0}
