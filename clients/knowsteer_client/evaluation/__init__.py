"""`knowsteer eval`. Each evaluation plans its requests, and later sums up their stored results."""
