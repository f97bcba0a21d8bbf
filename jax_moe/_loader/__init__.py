"""Reads Hugging Face checkpoints. Needs the `checkpoints` extra."""
