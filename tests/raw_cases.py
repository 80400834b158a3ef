"""Raw tables that several test files share."""

import numpy as np
import pandas as pd


def shop(rows=400, seed=0):
    """A table with every kind of column, and a number that depends on most of them."""
    rng = np.random.default_rng(seed)

    def with_gaps(values):
        return pd.Series(values).mask(rng.random(rows) < 0.1)

    frame = pd.DataFrame(
        {
            "price": rng.lognormal(size=rows).round(2),
            "age": with_gaps(rng.integers(18, 80, rows)),
            "plan": with_gaps(rng.choice(["basic", "plus", 'über, "pro"'], rows)),
            "member": with_gaps(rng.random(rows) < 0.4),
            "joined": with_gaps(pd.Timestamp("2019-01-01") + pd.to_timedelta(rng.integers(10**8, size=rows), "s")),
            "customer": [f"c{seed}-{row}" for row in range(rows)],
            "country": "Chile",
        }
    )
    y = np.log(frame.price) + frame.age.isna() + 2 * (frame.plan == "plus") + (frame.joined.dt.day_of_week > 4)
    return frame, y.to_numpy(float) + 0.1 * rng.normal(size=rows)


def ragged(rows, columns, seed=0):
    """Columns of numbers and of text, each with its own number of values."""
    rng, frame = np.random.default_rng(seed), {}
    for index in range(columns):
        values = rng.normal(size=rng.choice([2, 3, 9, rows]))
        values = np.where(rng.random(rows) < 0.1 * (index % 2), np.nan, rng.choice(values, rows))
        frame[f"c{index}"] = values.astype(str) if index % 3 == 2 else values
    return pd.DataFrame(frame)
