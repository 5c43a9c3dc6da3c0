"""The worker: Dramatiq jobs that route events, run turns and keep things tidy."""
