"""Real data, which the repository does not hold. docs/performance.md says where each file comes from."""

import gzip
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest


def data_path(name):
    for folder in os.environ.get("FASTNN_DATA", "").split(os.pathsep):
        if folder and (path := Path(folder, name)).exists():
            return path
    return pytest.skip(f"no folder in FASTNN_DATA has {name}")


def fashion_mnist():
    def read(name, header):
        return np.frombuffer(gzip.decompress(data_path(f"{name}-ubyte.gz").read_bytes()), np.uint8, offset=header)

    return [
        (read(f"{part}-images-idx3", 16).reshape(-1, 784), read(f"{part}-labels-idx1", 8)) for part in ("train", "t10k")
    ]


def adult():
    """Text columns one-hot encoded."""
    frame = pd.read_csv(data_path("adult.csv.gz"))
    y = frame.pop("income").astype("category").cat.codes
    X = pd.get_dummies(frame, dtype=float)
    return (X[:32_561], y[:32_561]), (X[32_561:], y[32_561:])


def letters():
    frame = pd.read_csv(data_path("letter_recognition.csv.gz"))
    y, X = frame.pop("letter").astype("category").cat.codes, frame
    return (X[:16_000], y[:16_000]), (X[16_000:], y[16_000:])


def california():
    """The numeric columns as they are, less the rows with gaps. A random fifth is the test set."""
    frame = (
        pd.read_csv(data_path("california_housing.csv.gz"))
        .select_dtypes("number")
        .dropna()
        .sample(frac=1, random_state=0)
    )
    y, X, cut = frame.pop("median_house_value"), frame, len(frame) // 5
    return (X[cut:], y[cut:]), (X[:cut], y[:cut])
