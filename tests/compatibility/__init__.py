"""What users stored or wrote against a release must keep working. Never edit or regenerate v1/: add a folder."""
