"""Each stage declares itself as `STAGE`, beside its data, its fit and its figures."""
