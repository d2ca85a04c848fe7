"""The zoo's own process. The stand-ins change vLLM for good, so they cannot share one with other tests."""

import gc
import importlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool


class Worker:
    def __init__(self, scratch):
        self._scratch, self._pool = scratch, None

    def run(self, job, **arguments):
        """Call a function of jobs.py. An exception comes back with its traceback."""
        if self._pool is None:
            context = multiprocessing.get_context("spawn")
            self._pool = ProcessPoolExecutor(1, context, initializer=_prepare, initargs=(self._scratch,))
        try:
            return self._pool.submit(_call, job, arguments).result()
        except BrokenProcessPool:
            self.close()  # The next case gets a new process.
            raise

    def close(self):
        if self._pool is not None:
            self._pool.shutdown()
            self._pool = None


def _prepare(scratch):
    import torch

    from zoo import stand_ins

    os.environ.update(HF_HOME=f"{scratch}/huggingface", HF_HUB_OFFLINE="1", VLLM_CACHE_ROOT=f"{scratch}/vllm")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    torch.use_deterministic_algorithms(True)  # Fills new tensors with NaN, so a weight that is never loaded shows.
    stand_ins.install(scratch)


def _call(job, arguments):
    try:
        return getattr(importlib.import_module("zoo.jobs"), job)(**arguments)
    finally:
        # vLLM collects garbage twice a load, which would otherwise walk all that has been imported.
        gc.collect()
        gc.freeze()
