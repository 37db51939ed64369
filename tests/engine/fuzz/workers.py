"""Checks many seeds in worker processes, so that a crash or a hang costs one seed and names it."""

import faulthandler
import gc
import multiprocessing
import queue
import traceback
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import jax

from tests.engine.fuzz.cases import generate
from tests.engine.fuzz.check import Outcome, check, with_options

SECONDS_FOR_A_SEED = 300


def case_of(family, seed, backend=None, values_only=False):
    case = generate(family, seed)
    case = with_options(case, gradients=()) if values_only else case
    return with_options(case, backend=backend) if backend else case


def check_seed(family, seed, backend=None, optimise=False, values_only=False):
    faulthandler.dump_traceback_later(SECONDS_FOR_A_SEED, exit=True)
    if seed % 50 == 0:
        jax.clear_caches()
        gc.collect()
    try:
        case = case_of(family, seed, backend, values_only)
        outcome = check(case, optimise=optimise)
        return outcome._replace(detail=f"{case}\n{outcome.detail}") if outcome.failed else outcome
    except Exception:
        return Outcome("invalid", f"The generator or the oracle failed:\n{traceback.format_exc(-4)}")
    finally:
        faulthandler.cancel_dump_traceback_later()


def _prepare_worker():
    faulthandler.enable()
    gc.freeze()
    gc.set_threshold(50_000)
    jax.config.update("jax_traceback_in_locations_limit", 0)


def in_workers(function, tasks, jobs):
    """`function(*task)` for each task, in order."""

    def new_worker():
        return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _prepare_worker, max_tasks_per_child=500)

    def run(task):
        worker = idle.get()
        try:
            return worker.submit(function, *task).result()
        except BrokenProcessPool:
            worker = new_worker()
            return Outcome("crashed", "The worker died, or hung.")
        finally:
            idle.put(worker)

    idle = queue.SimpleQueue()
    for _ in range(jobs):
        idle.put(new_worker())
    with ThreadPoolExecutor(jobs) as threads:
        yield from threads.map(run, tasks)
    for _ in range(jobs):
        idle.get().shutdown()
