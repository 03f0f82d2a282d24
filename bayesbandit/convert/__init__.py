"""Rewrite the model that a user already has as an ordinary model of one round."""
