"""Posteriors: what an engine is, the engines, and looks at their states."""
