"""The page that says how far to trust a profile."""
