"""Lets a `sitecustomize.py` patch a module without importing it into every process."""

import sys
from importlib.machinery import PathFinder


def after_import(module_name, patch):
    """Calls `patch` with the module, once something imports it."""

    class Finder:
        def find_spec(self, name, path, target=None):
            if name != module_name:
                return None
            spec = PathFinder.find_spec(name, path)
            execute = spec.loader.exec_module

            def execute_and_patch(module):
                execute(module)
                patch(module)

            spec.loader.exec_module = execute_and_patch
            return spec

    sys.meta_path.insert(0, Finder())
