"""From a request's items to a changed stream: plan, then program, then bank, then taps."""
