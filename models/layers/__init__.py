"""The layers that the families share. A layer is a plain callable, built from a `Builder`."""
