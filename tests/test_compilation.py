"""What compiles, when, and what the disk cache does when things go wrong."""

import compileall
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import fastnn_kernels
from cases import python

SHUFFLE = """
    from fastnn_kernels.cpu import shuffle
    print(shuffle.permutation(5, 1).tolist(), "cached" if shuffle._fill.stats.cache_hits else "compiled")
"""
UPGRADE = ("SHUFFLE_ROUNDS = 3", "SHUFFLE_ROUNDS = 2 + 2")


def test_after_one_fit_and_prediction_nothing_else_compiles():
    source = """
        import numpy as np, fastnn as f, sys
        from numba.core import event
        X, y = np.ones((40, 3), np.float32), np.zeros(40, int)
        (first := f.Trainer(f.Sequential([f.Dense(1)]), "mse", "sgd")).fit(X, y, epochs=1)
        first.model.predict(X)
        with event.install_recorder("numba:compile") as compiled:
            layers = [f.MinMax(), f.Dense(33, "gelu"), f.BatchNorm(), f.Dropout(0.1), f.Dense(2, "softmax", l1=0.1)]
            trainer = f.Trainer(f.Sequential(layers), "cross_entropy", "adam", batch_size=None)
            trainer.fit(X.astype(np.uint8)[:, ::-1], y, epochs=2, validation=0.2, class_weight={0: 2})
            trainer.model.predict(X[:1].tolist())
        print(len(compiled.buffer), "sklearn" in sys.modules, "numba.cuda" in sys.modules)
    """
    assert python(source).split() == ["0", "False", "False"]


@pytest.mark.parametrize(
    "damaged", [lambda code: b"", lambda code: code[:-9], lambda code: code.replace(b"\x89", b"\x88")]
)
def test_a_damaged_cache_is_a_miss_and_is_mended(damaged, tmp_path):
    first = python(SHUFFLE, NUMBA_CACHE_DIR=str(tmp_path))
    (path,) = tmp_path.rglob("*.code")
    path.write_bytes(damaged(path.read_bytes()))
    assert python(SHUFFLE, NUMBA_CACHE_DIR=str(tmp_path)) == first
    assert python(SHUFFLE, NUMBA_CACHE_DIR=str(tmp_path)) == first.replace("compiled", "cached") != first


@pytest.fixture
def installed(tmp_path):
    """A copy of the kernels, and an environment that uses it from a home where nothing can be made."""
    package = tmp_path / "fastnn_kernels"
    shutil.copytree(Path(fastnn_kernels.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    nowhere = dict.fromkeys(["HOME", "XDG_CACHE_HOME"], str(package / "py.typed"))
    return package, nowhere | {"PYTHONPATH": str(tmp_path), "NUMBA_CACHE_DIR": ""}


def test_an_upgrade_misses_the_old_cache_and_clears_it(installed):
    package, environment = installed
    before = python(SHUFFLE, **environment)
    hashing = package / "formulas" / "hashing.py"
    hashing.write_text(hashing.read_text().replace(*UPGRADE))
    after = python(SHUFFLE, **environment)
    assert "compiled" in after
    assert after != before
    assert len(list(package.rglob("*.code"))) == 1


@pytest.mark.parametrize("form", ["zip", "bytecode"])
def test_an_upgrade_is_seen_without_source_files(form, installed, tmp_path):
    package, environment = installed

    def packed(name):
        copy = shutil.copytree(package, tmp_path / name / package.name).parent
        if form == "zip":
            path = shutil.make_archive(copy, "zip", copy)
        else:
            compileall.compile_dir(path := copy, quiet=1, legacy=True)
            for source in list(copy.rglob("*.py")):
                source.unlink()
        return environment | {"PYTHONPATH": str(path), "NUMBA_CACHE_DIR": str(tmp_path / "cache")}

    before = python(SHUFFLE, **(old := packed("old")))
    assert python(SHUFFLE, **old) == before.replace("compiled", "cached")
    hashing = package / "formulas" / "hashing.py"
    hashing.write_text(hashing.read_text().replace(*UPGRADE))
    after = python(SHUFFLE, **packed("new"))
    assert "compiled" in after
    assert after != before


def test_a_process_that_outlives_an_upgrade_stores_nothing_for_the_new_version(installed):
    package, environment = installed
    upgrade = f"""
    import pathlib, fastnn_kernels.cpu.shuffle
    hashing = pathlib.Path({str(package / "formulas" / "hashing.py")!r})
    hashing.write_text(hashing.read_text().replace(*{UPGRADE}))
    """
    before, after = python(upgrade + SHUFFLE, **environment), python(SHUFFLE, **environment)
    assert "compiled" in after
    assert after != before


def test_a_module_imported_after_an_upgrade_stores_nothing_for_the_old_version(installed):
    package, environment = installed
    upgrade = f"""
    import pathlib, sys, fastnn_kernels.cpu.scanning, numpy as np
    fastnn_kernels.cpu.scanning.all_bounded(np.ones(1), 1.0)
    pathlib.Path({str(package / "cpu" / "late.py")!r}).write_text(
        "from .compilation import entry\\nversion = entry(lambda: " + sys.argv[1] + ")"
    )
    from fastnn_kernels.cpu.late import version
    print(version())
    """
    for version in ("1", "22"):
        (package / "cpu" / "late.py").write_text("")
        assert python(upgrade, version, **environment).split() == [version]


def test_code_compiled_under_other_settings_is_missed(tmp_path):
    runs = [python(SHUFFLE, NUMBA_CACHE_DIR=str(tmp_path), NUMBA_OPT=level).split()[-1] for level in "030"]
    assert runs == ["compiled", "compiled", "cached"]


def test_without_the_jit_the_cpu_says_why_and_numpy_works():
    source = """
        import numpy as np, pytest, fastnn as f
        X, y = np.random.default_rng(0).random((40, 3)), np.arange(40) % 2
        model = f.Sequential([f.Standardize(), f.Dense(4, "relu"), f.Dense(2, "softmax")])
        trainer = f.Trainer(model, "cross_entropy", "adam", device="numpy")
        trainer.fit(X, y, epochs=2, validation=0.2)
        trainer.step(X, y), trainer.evaluate(X, y), model.predict(X, device="numpy")
        for solver in ("adam", "lbfgs"):
            f.MLPClassifier(solver=solver, tol=9, device="numpy").fit(X, y).predict(X[:1])
        with pytest.raises(ValueError, match="is NaN"):
            model.predict(X * np.nan, device="numpy")
        for call in (
            lambda: model.predict(X),
            lambda: f.Trainer(model, "cross_entropy", "adam").fit(X, y, epochs=1),
            lambda: f.MLPClassifier().fit(X, y),
            model.to_numba,
        ):
            with pytest.raises(RuntimeError, match='NUMBA_DISABLE_JIT.*device="numpy"'):
                call()
    """
    python(source, NUMBA_DISABLE_JIT="1")


def test_an_installation_that_cannot_be_written_uses_the_home_or_nothing(installed, tmp_path):
    package, environment = installed
    (package / "cpu" / "__pycache__").touch()  # which stops even root
    assert "compiled" in python(SHUFFLE, **environment)
    environment |= dict.fromkeys(["HOME", "XDG_CACHE_HOME"], str(tmp_path / "home"))
    assert [python(SHUFFLE, **environment).split()[-1] for _ in range(2)] == ["compiled", "cached"]


def test_eight_processes_compile_at_once(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        outputs = list(pool.map(lambda _: python(SHUFFLE, NUMBA_CACHE_DIR=str(tmp_path)), range(8)))
    last = python(SHUFFLE, NUMBA_CACHE_DIR=str(tmp_path))
    assert {output.replace("compiled", "cached") for output in outputs} == {last}
    assert len(list((tmp_path / "fastnn").iterdir())) == 1


def test_precompile_says_so_once_and_leaves_nothing_to_compile(tmp_path):
    terminal = "import sys; sys.stderr = sys.stdout; sys.stdout.isatty = lambda: True\n"
    assert (
        python(terminal + "import fastnn; fastnn.precompile('float32')", NUMBA_CACHE_DIR=str(tmp_path)).count(
            "compiling"
        )
        == 1
    )
    source = """import fastnn, numpy as np
X, y = np.random.default_rng(0).random((500, 4), np.float32), np.arange(500) % 3
estimator = fastnn.MLPClassifier(batch_norm=True, tol=9).fit(X, y)
for _ in range(3):
    estimator.partial_fit(X[:2], y[:2]).predict(X[:1])
fastnn.cross_validate(fastnn.Trainer(fastnn.Sequential([fastnn.Dense(1)]), "mae", "adam"), X, y, epochs=1)"""
    assert "compiling" not in python(terminal + source, NUMBA_CACHE_DIR=str(tmp_path))


@pytest.mark.parametrize("change", ["del CompileResult._reduce", "CompileResult._rebuild = None", "hide_signature()"])
def test_a_changed_hook_of_numbas_costs_only_time(change, tmp_path):
    source = """
        import sys
        from numba.core.compiler import Compiler, CompileResult

        def hide_signature(real=Compiler.__init__):
            Compiler.__init__ = lambda self, *arguments, **options: real(self, *arguments, **options)

        exec(sys.argv[1])
        import numpy, fastnn_kernels
        from fastnn_kernels.cpu import compilation
        print(fastnn_kernels.activation("relu", numpy.array([-1.0, 2.0]))[0], bool(compilation._LINK_ONLY))
    """
    (package := tmp_path / "fastnn_kernels").mkdir()
    shutil.copytree(
        Path(fastnn_kernels.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"), dirs_exist_ok=True
    )
    for _ in range(2):  # the second finds whatever the first has cached
        printed = python(source, change, PYTHONPATH=str(tmp_path), NUMBA_CACHE_DIR=str(tmp_path))
        assert printed.strip() == f"[0. 2.] {change != 'hide_signature()'}"
