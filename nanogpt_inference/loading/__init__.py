"""Reading checkpoints, Hugging Face folders and tokenizers."""
