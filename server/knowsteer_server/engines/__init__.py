"""An engine serves the plain OpenAI API, and runs the jobs that an Exchange gives it."""
