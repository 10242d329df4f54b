"""OpenAI's API over one `Engine`. The names here are private; `ddtree serve` is the interface."""
