"""Speed against stock vLLM and Transformers. See docs/performance.md."""
