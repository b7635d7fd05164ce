"""The plugin to unmodified vLLM. No other code imports vLLM."""
