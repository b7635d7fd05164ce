"""Everything that speaks HTTP: the routes, the key and limits, and OpenAI's encoding."""
