"""An autoencoder squeezes unlabelled digits through eight numbers, which `predict(layer=...)` reads."""

from sklearn.datasets import load_digits
from sklearn.decomposition import PCA

import fastnn

pixels = load_digits().data / 16
encoder = [fastnn.Dense(64, "gelu"), fastnn.Dense(8)]
decoder = [fastnn.Dense(64, "gelu"), fastnn.Dense(64, "sigmoid")]
model = fastnn.Sequential([*encoder, *decoder], seed=0)
trainer = fastnn.Trainer(model, "mse", fastnn.Adam(3e-3))
trainer.fit(pixels[::2], pixels[::2], epochs=200)

unseen = pixels[1::2]
print("the first code:", model.predict(unseen, layer=len(encoder) - 1)[0].round(2))

pca = PCA(8).fit(pixels[::2])
error, linear_error = (
    trainer.evaluate(unseen, unseen)["loss"],
    ((pca.inverse_transform(pca.transform(unseen)) - unseen) ** 2).mean(),
)
print(f"mean squared error {error:.4f}, against {linear_error:.4f} for PCA with eight components")
assert error < linear_error
