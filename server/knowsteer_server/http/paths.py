"""The routes that run the model for knowsteer."""

CHAT, COMPLETIONS, KNOWLEDGE = "/v1/chat/completions", "/v1/completions", "/v1/knowledge"
CLAIMS, ACTIVATIONS = "/v1/claims", "/v1/activations"
DIRECTION, READOUT = "/v1/directions/{name:path}", "/v1/readouts/{name:path}"
PROFILE_ZIP = "/v1/profile.zip"
GENERATING = (CHAT, COMPLETIONS, KNOWLEDGE, CLAIMS, ACTIVATIONS)
