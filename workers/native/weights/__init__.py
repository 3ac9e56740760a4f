"""A rank's weights: read from storage, updated in place, or pulled from another rank."""
