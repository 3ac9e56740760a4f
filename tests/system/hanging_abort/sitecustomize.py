"""On a cluster's PYTHONPATH, it has the abort of rank 1 hang, as NCCL's may."""

import sys
import threading

from import_hook import after_import


def hang_on_rank_1(groups, release_graphs):
    if sys.modules["torch.distributed"].get_rank() == 1:
        threading.Event().wait()


def patch(module):
    module.abort_communicators = hang_on_rank_1


after_import("crossfeed.workers.nccl_abort", patch)
