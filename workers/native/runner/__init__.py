"""The model runner: a step's input tensors, forward pass, CUDA graphs and sampling."""
