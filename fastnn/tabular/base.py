"""What the two estimators share: their parameters, their networks, and their files."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.utils import check_array, check_random_state

from .._arguments import choice, optional_count
from .._backends import backend_class
from .._backends.protocol import Dataset
from .._data.raw import RawTable, raw_table
from .._encoder import Encoder
from .._exports import Exported
from .._files import storage
from .._files.saved import Saved
from .._network import Network
from .._summary import columns_table
from ..model import Sequential
from . import recipe
from .training import DTYPE, Problem

PLACEMENT = {"threads": None, "device": "cpu"}  # which a pickle keeps, and a file does not


class BaseTabular(Saved, Exported, BaseEstimator):
    effort: str
    random_state: Any
    threads: int | None
    device: str

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.categorical = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return "_members" in vars(self)

    def summary(self) -> None:
        """Prints what was made of each column, and the networks' sizes."""
        networks = self._networks()
        sizes = {"-".join(str(each.architecture.taps[i].width) for i in (0, 1, 3)): None for each in networks}
        print(f"{columns_table(self._encoder)}\n\nthe mean of {len(networks)} networks: {', '.join(sizes)}")

    def save(self, path: storage.PathLike) -> None:
        """Writes one file for `fastnn.load`, with the encoder, the networks and any labels."""
        self._networks()
        storage.write(path, self.__getstate__() | {"parameters": self._plain_parameters(), "others": {}})

    @property
    def _encoder(self) -> Any:
        return self._networks()[0].encoder

    def _networks(self) -> list[Network]:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"This {type(self).__name__} instance is not fitted yet. Call 'fit' first.")
        return self._members

    def _table(self, X: Any) -> RawTable:
        """Arrays get scikit-learn's checks first, for the errors that its users know."""
        if isinstance(X, np.ndarray) and not (X.ndim == 2 and X.size and X.dtype.kind != "c") and not X.dtype.names:
            check_array(X, dtype=None, ensure_all_finite=False, estimator=self)
        return raw_table(X, "X")

    def _begin(self) -> int:
        """Checks the parameters, and draws the fit's seed."""
        choice("effort", self.effort, recipe.EFFORTS)
        optional_count("threads", self.threads)
        backend_class(self.device)
        return int(check_random_state(self.random_state).randint(2**31))

    def _problem(self, data: Dataset, seed: int) -> Problem:
        """On the dataset's rows, which have weight."""
        rows = data.row_numbers
        encoder = Encoder.fitted(
            data.features, rows, recipe.bins_for(self.effort, len(rows), data.features.shape[1]), self.threads
        )
        weights = None if data.weights is None else data.weights / data.weights[rows].mean(dtype=np.float64)
        data = data._replace(features=encoder.positions(data.features, DTYPE, self.threads), weights=weights)
        return Problem(encoder, data, seed, self.device, self.threads)

    def _adopt(self, members: list[Network], **attributes: Any) -> Self:
        encoder: Any = members[0].encoder
        self.__dict__.pop("feature_names_in_", None)
        if encoder.named and encoder.names != tuple(map(str, range(len(encoder.names)))):
            self.feature_names_in_ = np.array(encoder.names, object)
        self.__dict__.update(attributes, n_features_in_=len(encoder.columns), _members=members)
        return self

    def _positions(self, X: Any) -> np.ndarray:
        encoder, table = self._encoder, self._table(X)
        if table.names is None and table.shape[1] != self.n_features_in_:
            expected = f"{type(self).__name__} is expecting {self.n_features_in_} features as input"
            raise ValueError(f"X has {table.shape[1]} features, but {expected}")
        return encoder.positions(table, DTYPE, optional_count("threads", self.threads))

    def _mean(self, networks: Sequence[Network], positions: np.ndarray) -> np.ndarray:
        outputs = (network.predict(positions, None, self.device, self.threads)[0] for network in networks)
        total = next(outputs).astype(np.float64)
        for others in outputs:
            total += others
        return total / len(networks)

    def _plain_parameters(self) -> dict[str, Any]:
        """A file holds no generator."""
        seed = int(self.random_state) if isinstance(self.random_state, int | np.integer) else None
        return {name: x for name, x in self.get_params().items() if name not in PLACEMENT} | {"random_state": seed}

    def _describe(self) -> dict[str, Any]:
        parameters = self.get_params(deep=False)
        others = {name: x for name, x in vars(self).items() if name not in (*parameters, *self._FITTED)}
        kept = {"parameters": parameters, "others": others, "fitted": None}
        if self.__sklearn_is_fitted__():
            networks = [described(network) for network in self._members]
            kept["fitted"] = {"encoder": self._encoder.describe(), "members": networks, **self._describe_fit()}
        return kept

    def _restore(self, kept: Mapping[str, Any]) -> None:
        parameters = PLACEMENT | kept["parameters"]
        self.__dict__.update(kept["others"], **{name: parameters[name] for name in self._get_param_names()})
        if (fitted := kept["fitted"]) is not None:
            network = functools.partial(restored, Encoder.described(fitted["encoder"]))
            members = list(map(network, fitted["members"]))
            if len({member.architecture.outputs for member in members}) != 1:
                raise ValueError("its networks do not have the same outputs")
            self._adopt(members, **self._restore_fit(fitted, members[0].architecture.outputs, network))

    _FITTED: tuple[str, ...] = ("_members", "n_features_in_", "feature_names_in_")

    def _describe_fit(self) -> dict[str, Any]:
        raise NotImplementedError

    def _restore_fit(self, fitted: Mapping[str, Any], outputs: int, network: Any) -> dict[str, Any]:
        raise NotImplementedError


def described(network: Network) -> dict[str, Any]:
    """Without its encoder, which is kept once for all."""
    return network.describe(with_encoder=False) | {"layers": network.architecture.layers}


def restored(encoder: Encoder, kept: Mapping[str, Any]) -> Network:
    return Network.described(Sequential(kept["layers"]).layers, len(encoder.columns), DTYPE, kept, encoder)
