"""Proofs that a model has a closed-form posterior."""
