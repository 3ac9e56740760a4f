"""On a cluster's PYTHONPATH, it has the abort of rank 1 hang, as NCCL's may."""

import sys
import threading
from importlib.machinery import PathFinder


def hang_on_rank_1(groups, release_graphs):
    if sys.modules["torch.distributed"].get_rank() == 1:
        threading.Event().wait()


class Patcher:
    def find_spec(self, name, path, target=None):
        if name != "crossfeed.workers.nccl_abort":
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            module.abort_communicators = hang_on_rank_1

        spec.loader.exec_module = execute_and_patch
        return spec


sys.meta_path.insert(0, Patcher())
