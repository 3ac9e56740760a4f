"""Draft models that have a checkpoint of their own: `speculation.model`."""
