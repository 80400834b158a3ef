"""From raw training rows to predictions for raw test rows, by each library at its defaults."""

import pandas as pd
from sklearn import ensemble

import fastnn

HIST_LEVELS = 254  # the most that it takes


def _text_columns(X):
    return list(X.select_dtypes(exclude=["number", "bool"]))


def as_categories(train, test, most=None):
    train, test = train.copy(), test.copy()
    for name in _text_columns(train):
        levels = train[name].value_counts().index[:most]
        for frame in train, test:
            frame[name] = pd.Categorical.from_codes(levels.get_indexer(frame[name]), levels)
    return train, test


def _predictions(model, is_class, train, test, y):
    model.fit(train, y)
    return model.predict_proba(test) if is_class else model.predict(test)


def hist_gradient_boosting(train, y, test, is_class):
    kind = ensemble.HistGradientBoostingClassifier if is_class else ensemble.HistGradientBoostingRegressor
    return _predictions(kind(random_state=0), is_class, *as_categories(train, test, HIST_LEVELS), y)


def lightgbm(train, y, test, is_class):
    from lightgbm import LGBMClassifier, LGBMRegressor

    model = (LGBMClassifier if is_class else LGBMRegressor)(random_state=0, verbose=-1)
    return _predictions(model, is_class, *as_categories(train, test), y)


def catboost(train, y, test, is_class):
    from catboost import CatBoostClassifier, CatBoostRegressor

    text = _text_columns(train)
    model = (CatBoostClassifier if is_class else CatBoostRegressor)(
        cat_features=text, verbose=0, allow_writing_files=False
    )
    frames = (frame.assign(**{name: frame[name].fillna("").astype(str) for name in text}) for frame in (train, test))
    return _predictions(model, is_class, *frames, y)


def networks(train, y, test, is_class, effort="fast"):
    kind = fastnn.TabularClassifier if is_class else fastnn.TabularRegressor
    return _predictions(kind(effort, random_state=0), is_class, train, test, y)
