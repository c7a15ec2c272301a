"""The one training loop, and batched inference."""
