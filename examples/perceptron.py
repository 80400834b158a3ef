"""Rosenblatt's perceptron tells one kind of iris from the others."""

from sklearn.datasets import load_iris

import fastnn

X, species = load_iris(return_X_y=True)
is_setosa = species == 0

# A threshold, half squared error and one row at a time make up the perceptron rule.
model = fastnn.Sequential([fastnn.Dense(1, "threshold")], seed=0)
trainer = fastnn.Trainer(model, "half_squared_error", fastnn.SGD(0.1), batch_size=1)
history = trainer.fit(X, is_setosa, epochs=100, callbacks=[lambda epoch: epoch.loss == 0 and epoch.stop()])

print("mistakes by epoch:", [round(2 * loss * len(X)) for loss in history["loss"]])
assert trainer.evaluate(X, is_setosa)["accuracy"] == 1
