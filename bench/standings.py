"""The results on raw tables: a row for each table, and geometric means."""

import numpy as np

BASE = "HistGradientBoosting"


class Standings:
    def __init__(self):
        self.rows, self.coverage, self.notes = [], {}, []

    def add(self, group, name, is_class, figures):
        """`figures` has each contestant's loss and seconds."""
        self.rows.append((group, name, is_class, figures))

    def ratios(self, contestant, against, group, kinds=(True, False)):
        chosen = [figures for own, _, is_class, figures in self.rows if own == group and is_class in kinds]
        return np.array([np.divide(figures[contestant], figures[against]) for figures in chosen])

    def mean(self, *arguments):
        return np.exp(np.log(self.ratios(*arguments)).mean(0))

    def lines(self):
        names = list(self.rows[0][3]) if self.rows else []
        if names:
            yield f"\nLoss and time, over {BASE}'s: {', '.join(names[1:])}"
        for group, name, _, figures in self.rows:
            cells = ("{:7.3f} {:6.2f}".format(*np.divide(figures[each], figures[BASE])) for each in names[1:])
            yield f"{group:7}{name:11}{figures[BASE][1] * 1e3:6.0f} ms " + " ".join(cells)
        for group in dict.fromkeys(row[0] for row in self.rows):
            pairs = [(each, BASE) for each in names[1:]] + [("fast", "LightGBM"), ("thorough", "CatBoost")]
            for pair in (pair for pair in pairs if pair[1] in names):
                each, (loss, seconds) = self.ratios(*pair, group), self.mean(*pair, group)
                numbers = self.ratios(*pair, group, [False])
                yield (
                    f"{group}: {pair[0]} over {pair[1]}: loss {loss:.3f} ({(each[:, 0] < 1).sum()} of {len(each)}, "
                    f"worst {each[:, 0].max():.3f}), time {seconds:.3f} (worst {each[:, 1].max():.2f})"
                    + (f"; loss on numbers {self.mean(*pair, group, [False])[0]:.3f}" if len(numbers) else "")
                )
        if self.coverage:
            yield "90% intervals cover " + ", ".join(f"{name} {share:.1%}" for name, share in self.coverage.items())
        yield from self.notes
