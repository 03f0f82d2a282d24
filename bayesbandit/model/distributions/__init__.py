"""What a model's distributions imply: supports, means and scales."""
