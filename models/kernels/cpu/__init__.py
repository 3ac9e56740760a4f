"""The C kernels, for the CPU. A decode step is otherwise spent in thousands of small torch calls.

A kernel has the name and the arguments of its reference implementation. It returns None, before it changes anything,
for a case that it leaves to the reference. Every kernel is batch-invariant. So must be the choice between it and the
reference, unless `invariant/` has a version of its own.
"""
