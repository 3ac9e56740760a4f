"""Step costs estimated from a model's config, measured kernels and published link speeds."""
