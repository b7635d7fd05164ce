"""The routes that run the model for knowsteer."""

CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
KNOWLEDGE, CLAIMS, ACTIVATIONS = "/v1/knowledge", "/v1/claims", "/v1/activations"
DIRECTION, READOUT = "/v1/directions/{name:path}", "/v1/readouts/{name:path}"
PROFILE_ZIP = "/v1/profile.zip"
GENERATING = (CHAT, COMPLETIONS, RESPONSES, KNOWLEDGE, CLAIMS, ACTIVATIONS)
