"""A fit and a search on 1 to 16 CPU threads, beside JAX and PyTorch if they are installed: python bench/scaling.py"""

import functools

import joblib

import fastnn
from peers import INSTALLED
from rivals import Local, Peer, dismiss
from workloads import Workload

FIT, SEARCHED = Workload((40, 256, 256, 256, 2), 256, 20_480), Workload((30, 64, 2), 32, 8000)
FOLDS = 16


def main():
    (X, y), rows = FIT.data(), SEARCHED.data()
    fitted, searched = ("-".join(map(str, workload.sizes)) for workload in (FIT, SEARCHED))
    print(f"threads  epoch of {fitted}, and {FOLDS} folds of {searched}")
    for threads in (count for count in (1, 16, 8, 2, 4, 12) if count <= joblib.cpu_count()):
        search = functools.partial(
            fastnn.cross_validate, SEARCHED.trainer(), *rows, folds=FOLDS, epochs=10, threads=threads
        )
        contestants = [
            Local("fastnn", functools.partial(FIT.trainer(threads=threads).fit, X, y, epochs=1)),
            *(Peer(name, threads, make, FIT) for name, make in INSTALLED.items() if name != "scikit-learn"),
            Local("search", search),
        ]
        times = [(each.name, (each.answer(), each.seconds(), each.seconds())[-1]) for each in contestants]
        print(f"{threads:7} ", ", ".join(f"{name} {seconds * 1e3:.1f} ms" for name, seconds in times), flush=True)
        dismiss()


if __name__ == "__main__":
    main()
