"""Jobs: many prompts through one decoder."""
