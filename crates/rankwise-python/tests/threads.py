"""Ranks as threads. They get on as calls release the GIL."""

from concurrent.futures import ThreadPoolExecutor

import rankwise


class Store(dict):
    set = dict.__setitem__


def spawn(size, work, timeout=60):
    store = Store()

    def rank(number):
        with rankwise.Communicator.from_store(store, number, size, timeout=timeout) as comm:
            return work(comm)

    with ThreadPoolExecutor(size) as pool:
        ranks = [pool.submit(rank, it) for it in range(size)]
    errors = [it.exception() for it in ranks if it.exception()]
    for error in sorted(errors, key=lambda it: isinstance(it, rankwise.Error)):
        raise error
    return [it.result() for it in ranks]
