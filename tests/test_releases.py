"""Every release opens the files and pickles of every earlier one. saved/make.py writes them, and they stay for good."""

import json
import pickle
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import fastnn
from cases import python
from fastnn import Trainer
from saved import make

KEPT = Path(__file__).with_name("saved")
FOLDERS = sorted(path for path in KEPT.glob("v*") if path.is_dir())
FIGURES = {
    folder / name: figures
    for folder in FOLDERS
    for name, figures in json.loads((folder / make.FIGURES).read_text()).items()
}
# These are older than make.py, and have their figures in another form.
OLDEST = json.loads((KEPT / "v1.json").read_text())
OLDEST_FILES = [KEPT / "v1" / name for name in OLDEST if "." in name]
# The trainers' figures were taken with the batch-norm mean and variance that version 1 left after an epoch.
OLDEST_MOVING_AVERAGES = [0.1903552, 0.4682678, 0.09966671, 0.3255099], [0.09045289, 0.4458798, 0.1099188, 0.3590167]

# A predictor that was misread could crash its process, so none is opened in this one.
PREDICTORS = [path for path in FIGURES if make.kind(path.name) == "predictor"]
ONE_PICKLE_OF_EACH_KIND = {
    (path.parent, make.kind(path.name)): path for path in FIGURES if path.suffix == ".pickle" and path not in PREDICTORS
}
OPENED_APART = [*ONE_PICKLE_OF_EACH_KIND.values(), *PREDICTORS]

# scikit-learn says this of its own steps in a pipeline.
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")


def label(path):
    return f"{path.parent.name}/{path.name}"


def assert_agrees(found, expected, place="figures"):
    """A later release may have more fields than were recorded, but not fewer."""
    if isinstance(expected, dict):
        assert expected.keys() <= found.keys(), place
        for key, item in expected.items():
            assert_agrees(found[key], item, f"{place}[{key!r}]")
    elif isinstance(expected, list):
        assert len(found) == len(expected), place
        for index, item in enumerate(expected):
            assert_agrees(found[index], item, f"{place}[{index}]")
    elif isinstance(expected, float):
        # The absolute part is for results that cancel, and must not hide a small setting such as epsilon.
        assert found == pytest.approx(expected, rel=1e-4, abs=1e-5 if place[-2].isdigit() else 0), place
    else:
        assert found == expected, place


@pytest.mark.parametrize("path", [path for path in FIGURES if path not in PREDICTORS], ids=label)
def test_a_kept_object_behaves_as_it_did(path):
    assert_agrees(make.observe(path.name, make.read(path)), FIGURES[path])


def test_a_pickle_opens_before_fastnn_is_imported():
    """One process imports the slow dependencies, and forks a child without fastnn for each pickle."""
    source = """
        import json, multiprocessing, pathlib, pickle, sys, traceback
        import numba, pandas, pyarrow, sklearn.model_selection, sklearn.neural_network, sklearn.pipeline

        def report(path):
            try:
                assert not any(name.startswith("fastnn") for name in sys.modules)
                kept = pickle.loads(path.read_bytes())
                from saved import make
                figures = make.observe(path.name, kept)
            except Exception:
                figures = traceback.format_exc()
            print(json.dumps([str(path), figures]), flush=True)

        sys.path.append(sys.argv[1])
        for name in sys.argv[2:]:
            child = multiprocessing.get_context("fork").Process(target=report, args=[pathlib.Path(name)])
            child.start()
            child.join()
            if child.exitcode:
                print(json.dumps([name, f"its process ended with {child.exitcode}"]), flush=True)
    """
    reports = dict(map(json.loads, python(source, KEPT.parent, *OPENED_APART).splitlines()))
    for path in OPENED_APART:
        found = reports[str(path)]
        assert isinstance(found, dict), f"{label(path)}: {found}"
        assert_agrees(found, FIGURES[path], f"{label(path)}: figures")


@pytest.mark.parametrize("path", sorted(KEPT.glob("v*/trainer-*.safetensors")), ids=label)
def test_a_trainers_file_opens_as_a_model(path):
    assert_agrees(make.plain(make.model_as_it_is(fastnn.load(path))), FIGURES[path]["model"])


@pytest.mark.parametrize("path", sorted(KEPT.glob("v*/arrow-*")), ids=label)
def test_a_model_from_an_arrow_table_opens_without_its_training_values(path, tmp_path):
    """Version 1 took the first values of each column for its name."""
    model, table = make.read(path), pa.table(dict(zip(make.COLUMNS, make.ROWS.T, strict=True)))
    model.save(tmp_path / "again")
    for content in ((tmp_path / "again").read_bytes(), pickle.dumps(model)):
        assert not any(str(value).encode() in content for value in make.X[0])
    assert_agrees(model.predict(table).tolist(), FIGURES[path]["predictions"])


def test_every_kept_file_has_figures_and_names_no_folder():
    files = {path for folder in FOLDERS for path in folder.iterdir()}
    assert files == {*FIGURES, *OLDEST_FILES, *(folder / make.FIGURES for folder in FOLDERS)}
    folder = re.compile(rb"/(home|root|tmp|usr|var|opt|work|Users)/|site-packages")
    assert [label(path) for path in files if folder.search(path.read_bytes())] == []


@pytest.mark.parametrize("path", OLDEST_FILES, ids=label)
def test_files_of_every_release_open_whole(path):
    rows, figures = np.array(OLDEST["X"]), OLDEST[path.name]
    if path.suffix == ".pickle":
        kept = pickle.loads(path.read_bytes())
    else:
        kept = Trainer.load(path) if path.stem == "trainer" else fastnn.load(path)
    model = getattr(kept, "model", kept)
    predict = getattr(model, "predict_proba", model.predict)
    np.testing.assert_allclose(predict(rows), figures["predictions"], rtol=1e-4, atol=1e-6)
    if isinstance(kept, Trainer):
        kept.fit(rows, OLDEST["y"], epochs=1)
        weights = model.get_weights()
        model.set_weights([*weights[:6], *OLDEST_MOVING_AVERAGES, *weights[8:]])
    elif hasattr(kept, "partial_fit"):
        kept.partial_fit(rows, OLDEST["labels"])
    np.testing.assert_allclose(predict(rows), figures["after_an_epoch"], rtol=1e-4, atol=1e-6)
