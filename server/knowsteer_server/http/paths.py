"""The routes that run the model for knowsteer."""

CHAT, COMPLETIONS, KNOWLEDGE = "/v1/chat/completions", "/v1/completions", "/v1/knowledge"
CLAIMS = "/v1/claims"
GENERATING = (CHAT, COMPLETIONS, KNOWLEDGE, CLAIMS)
