"""Linear, multiple and logistic regression are networks with no hidden layer."""

import numpy as np
from sklearn.datasets import load_breast_cancer, load_diabetes
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import scale

import fastnn


def coefficients(layer, loss, X, y):
    model = fastnn.Sequential([layer], seed=0, dtype="float64")
    fastnn.Trainer(model, loss, fastnn.SGD(0.1, momentum=0.9), batch_size=None).fit(X, y, epochs=2000)
    return np.append(*model.get_weights())


X, y = load_diabetes(return_X_y=True)
for name, columns in (("linear", scale(X[:, [2]])), ("multiple", scale(X))):
    ours = coefficients(fastnn.Dense(1), "mse", columns, y)
    closed_form = np.linalg.lstsq(np.column_stack([columns, np.ones(len(y))]), y, rcond=None)[0]
    np.testing.assert_allclose(ours, closed_form, atol=1e-4)
    print(name, ours.round(1))

# scikit-learn adds ΣW²/2 to the sum of the rows' losses, and we add l2·ΣW² to their mean.
X, y = load_breast_cancer(return_X_y=True)
ours = coefficients(fastnn.Dense(1, "sigmoid", l2=0.5 / len(X)), "binary_cross_entropy", scale(X), y)
theirs = LogisticRegression(tol=1e-10, max_iter=1000).fit(scale(X), y)
np.testing.assert_allclose(ours, np.append(theirs.coef_, theirs.intercept_), atol=0.01)
print("logistic", ours.round(1))
