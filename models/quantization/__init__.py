"""Quantized weight formats: how a checkpoint stores them, and how they are kept in memory."""
