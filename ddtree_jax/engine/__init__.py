"""The host: requests, scheduling, budgets and replies."""
