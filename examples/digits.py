"""Classify scikit-learn's handwritten digits."""

import time

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import fastnn

X, X_test, y, y_test = train_test_split(*load_digits(return_X_y=True), random_state=0)
layers = [fastnn.MinMax(), fastnn.Dense(128, "relu"), fastnn.Dropout(0.1), fastnn.Dense(10, "softmax")]
trainer = fastnn.Trainer(fastnn.Sequential(layers, seed=0), "cross_entropy", fastnn.Adam(3e-3))

began = time.perf_counter()
trainer.fit(X, y, epochs=1)
ready = time.perf_counter()
trainer.fit(X, y, epochs=50)
done = time.perf_counter()

trainer.model.summary()
print(f"first epoch, with the kernels compiled or loaded: {ready - began:.2f} s")
print(f"50 more epochs: {done - ready:.3f} s")
print(f"test accuracy: {trainer.evaluate(X_test, y_test)['accuracy']:.1%}")
