"""Per-sample, mini-batch and full-batch descent, for the same number of epochs."""

from sklearn.datasets import load_digits

import fastnn

X, y = load_digits(return_X_y=True)

print("descent       loss in epoch 1, 5 and 20   test accuracy")
for name, batch_size, rate in (("per-sample", 1, 0.01), ("mini-batch", 32, 0.1), ("full-batch", None, 0.5)):
    model = fastnn.Sequential([fastnn.MinMax(), fastnn.Dense(32, "relu"), fastnn.Dense(10, "softmax")], seed=0)
    trainer = fastnn.Trainer(model, "cross_entropy", fastnn.SGD(rate), batch_size=batch_size)
    losses = trainer.fit(X[::2], y[::2], epochs=20)["loss"]
    accuracy = trainer.evaluate(X[1::2], y[1::2])["accuracy"]
    print(f"{name:14}{losses[0]:7.3f}{losses[4]:9.3f}{losses[19]:9.3f}{accuracy:16.1%}")
    assert losses[19] < losses[0] / 2
