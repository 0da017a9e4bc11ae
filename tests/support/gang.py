"""Real ranks for tests: processes forked from one that has imported PyTorch, so that a gang starts at once."""

import fcntl
import multiprocessing
import os
import sys
import termios
import traceback
from contextlib import contextmanager, suppress

import psutil

from tests.support.stores import eventually

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["stoker.torch", "torch.distributed.fsdp", "torch._dynamo", "pytest"])


def _rank(function, arguments, rank, size, port, environment, results):
    import torch
    import torch.distributed as dist

    os.environ.clear()
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo", RANK=str(rank), WORLD_SIZE=str(size))
    torch.set_num_threads(1)
    try:
        if port:
            dist.init_process_group("gloo", store=dist.TCPStore("127.0.0.1", port), rank=rank, world_size=size)
        results.send((True, function(rank, *arguments)))
    except BaseException:
        results.send((False, traceback.format_exc()))
    sys.stdout.flush()
    results.poll(None)  # until all are done, since gloo takes a rank's leaving for a fault
    os._exit(0)


@contextmanager
def gang(size, function, *arguments, group=True):
    """Starts `function(rank, *arguments)` on each rank, and gives the processes and their ends of a pipe."""
    import torch.distributed as dist

    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False) if group else None
    processes, pipes = [], []
    try:
        for rank in range(size):
            ours, theirs = _context.Pipe()
            setup = function, arguments, rank, size, store and store.port, dict(os.environ), theirs
            processes.append(_context.Process(target=_rank, args=setup))
            processes[-1].start()
            theirs.close()
            pipes.append(ours)
        yield processes, pipes
    finally:
        for process in processes:
            process.kill()
            process.join()


def on_ranks(size, function, *arguments, group=True):
    """What `function(rank, *arguments)` returns on each rank."""
    with gang(size, function, *arguments, group=group) as (_, pipes):
        results = {}
        while waiting := [pipe for pipe in pipes if pipe not in results]:
            for pipe in multiprocessing.connection.wait(waiting):
                passed, results[pipe] = pipe.recv()
                assert passed, f"rank {pipes.index(pipe)}: {results[pipe]}"
        return [results[pipe] for pipe in pipes]


def uploader_of(checkpointer):
    return psutil.Process(checkpointer._saver()._uploader.start().pid)


@contextmanager
def blocked(checkpointer):
    """Nothing that is saved meanwhile gets anywhere."""
    uploader = uploader_of(checkpointer)
    uploader.suspend()
    try:
        yield uploader
    finally:
        with suppress(psutil.NoSuchProcess):
            uploader.resume()


def kill_in_its_save(checkpointer):
    """A blocked uploader, once the save has been sent to it. Any sooner, it would just be replaced."""
    line = checkpointer._saver()._uploader._helper.line
    eventually(lambda: any(fcntl.ioctl(line, termios.TIOCOUTQ, bytes(4))))
    uploader_of(checkpointer).kill()
