"""A durable webhook receiver and agent-turn worker."""
