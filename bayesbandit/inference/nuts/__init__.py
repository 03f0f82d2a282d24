"""The engine for smooth posteriors with many parameters or rows: a few warm chains of NUTS."""
