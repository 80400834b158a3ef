"""A classifier with dropout: 10-fold cross-validation, then a grid search."""

from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split

import fastnn

X, X_test, y, y_test = train_test_split(*load_breast_cancer(return_X_y=True), random_state=0)


def build(units=16, dropout=0.2, rate=1e-3):
    layers = [fastnn.Standardize(), fastnn.Dense(units, "relu"), fastnn.Dropout(dropout), fastnn.Dense(1, "sigmoid")]
    return fastnn.Trainer(fastnn.Sequential(layers, seed=0), "binary_cross_entropy", fastnn.Adam(rate))


result = fastnn.cross_validate(build(), X, y, folds=10, epochs=50)
print(result, end="\n\n")

grid = {"units": [4, 32], "dropout": [0.0, 0.5], "rate": [1e-3, 1e-2]}
search = fastnn.grid_search(build, grid, X, y, epochs=200, validation=0.15, patience=10, scoring="neg_log_loss")
print(search)

accuracy = search.best_trainer.evaluate(X_test, y_test)["accuracy"]
print(f"test accuracy of the best: {accuracy:.1%}")
assert accuracy > 0.93
