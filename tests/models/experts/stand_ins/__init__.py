"""Stand-ins for the all-to-all libraries, which need GPUs. They move real data, over gloo.

Each refuses what its library's source refuses, and fills with rubbish what that leaves undefined.
They follow DeepEP 2.5.0, 2.1.0 and 1.2.1, and MoRI at 624002c8.
"""
