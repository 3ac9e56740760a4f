"""What runs in batch-invariant mode in place of something faster, under the same module and function name."""
