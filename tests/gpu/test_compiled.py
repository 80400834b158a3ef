"""The kernels compile for real GPUs, within their limits. This needs no GPU."""

import re

import numba
import numpy as np
import pytest

pytest.importorskip("cuda.bindings")

import fastnn
from cases import ACTIVATIONS, BODIES, LOSSES, OPTIMIZERS, last_layer
from expressions import random_activation, random_loss
from fastnn import Adam, Dense
from fastnn.model import built
from fastnn.trainer import loss_of
from fastnn_kernels.cuda import compiler, tables
from fastnn_kernels.cuda.block import Kernel
from fastnn_kernels.cuda.kernels import epoch_kernels, fit_kernel, schedule_for, stage_kernels
from fastnn_kernels.cuda.lowering import RuleShape
from fastnn_kernels.cuda.methods import Method
from fastnn_kernels.cuda.records import read
from fastnn_kernels.cuda.state import StateLayout
from fastnn_kernels.cuda.tuning import GpuTuning, Limits
from fastnn_kernels.graph import steps
from fastnn_kernels.staging import Variable, span
from raw_cases import ragged

GPUS = {75: Limits(40, 64 << 10), 80: Limits(108, 163 << 10), 90: Limits(132, 227 << 10)}  # T4, A100 and H100
each_gpu = pytest.mark.parametrize("capability", GPUS)


def kernels_of(layers, inputs, batch, capability, loss="cross_entropy", rule=None, dtype="float32"):
    """Those that would train it with validation, by either method, and predict."""
    trainer = fastnn.Trainer(fastnn.Sequential(layers, dtype=dtype), loss, "sgd")
    if layers[0].encodes:
        trainer.fit(ragged(300, inputs), np.zeros(300, int), epochs=0)
    architecture, labels = built(trainer.model, inputs).architecture, loss == "cross_entropy"
    bound = loss_of(trainer).bound(outputs := architecture.outputs, np.zeros((1, outputs + 1)))
    objective, rule = bound.objective(outputs), RuleShape.of(rule or Adam().rule())
    method = Method(StateLayout.for_training(architecture.training, GpuTuning()), GpuTuning(), GPUS[capability])
    training = steps.training_step(architecture.training, objective, labels)
    prediction = steps.inference(architecture.inference, architecture.inference.output, None, labels)
    shapes = {"training": method.in_stages(training, rule, batch), "measuring": method.in_stages(prediction)}
    kernels = [kernel for name, x in shapes.items() for kernel in stage_kernels(schedule_for(x), name).values()]
    if method.layout.step_work(batch) <= GpuTuning().search_work and (
        alone := method.in_one_block(training, rule, batch)
    ):
        following = {"calibration": architecture.calibration and architecture.calibration.pruned()}
        following["measuring"] = steps.measurement(architecture.inference, objective, labels)
        beside = [(name, method.beside(alone, graph)) for name, graph in following.items() if graph]
        kernels.append(fit_kernel(("training", alone), *beside))
    return kernels


def perceptron(*sizes):
    return [*(Dense(units, "relu") for units in sizes[:-1]), Dense(sizes[-1], "softmax")]


def checked_ptx(kernel, capability):
    ptx = compiler.ptx_of(compiler.emitted(kernel), capability)
    log = compiler.assembled(ptx, capability)[1]
    used = {name: max(map(int, re.findall(rf"(\d+) bytes {name}", log))) for name in ("spill", "stack")}
    assert used == {"spill": 0, "stack": 0}, kernel.name
    assert kernel.threads * int(re.search(r"used (\d+) registers", log)[1]) <= 1 << 16
    assert kernel.shared_bytes <= GPUS[capability].shared_bytes
    return ptx.decode()


def computes_in_float64(ptx):
    """Adding to a tally does not count."""
    return bool(re.search(r"\s(add|sub|mul|fma|div|sqrt|rcp)\.[\w.]*f64", ptx))


@each_gpu
@pytest.mark.parametrize("seed", range(6))
def test_a_drawn_network(seed, capability):
    rng = np.random.default_rng([seed, capability])

    def one_of(options):
        return options[rng.integers(len(options))]

    def up_to(most):
        return 1 + int(most ** rng.random())

    loss, dtype = one_of(LOSSES), ["float32", "float64"][seed % 2]
    layers = [
        Dense(up_to(1000), one_of(ACTIVATIONS)),
        *one_of(list(BODIES.values())[:-2]),
        last_layer(loss, up_to(300)),
    ]
    rule = one_of(OPTIMIZERS).rule()._replace(clip_norm=float(seed >= 4))
    for kernel in kernels_of(layers, up_to(2000), up_to(600), capability, loss, rule, dtype):
        ptx = checked_ptx(kernel, capability)
        # A whole fit's kernel also decides when to stop, and that is in float64, as a gradient's norm is.
        assert dtype == "float64" or rule.clip_norm or kernel.name == "whole_fit" or not computes_in_float64(ptx)


@each_gpu
@pytest.mark.parametrize(("columns", "units"), [(5, 18), (40, 64)])
def test_an_encoded_table(columns, units, capability):
    for kernel in kernels_of([fastnn.Encode(), *perceptron(units, 32, 3)], columns, 100, capability):
        assert not computes_in_float64(checked_ptx(kernel, capability)) or kernel.name == "whole_fit"


@pytest.mark.parametrize("seed", range(6))
def test_own_functions(seed):
    def loss(output, y):
        return (random_loss(seed)(output * np.linspace(1, 2, 7), y)) * 2

    layers, dtype = [Dense(20, random_activation(seed)), Dense(9, "sin"), Dense(7)], ["float32", "float64"][seed % 2]
    for kernel in kernels_of(layers, 5, 32, capability := list(GPUS)[seed % 3], loss, dtype=dtype):
        ptx = checked_ptx(kernel, capability)
        assert dtype == "float64" or kernel.name == "whole_fit" or not computes_in_float64(ptx)


@pytest.mark.parametrize(
    ("inputs", "sizes", "batch"), [(16, (64, 64, 26), 32), (54, (256, 128, 64, 7), 128), (784, (128, 10), 128)]
)
def test_a_benchmark_network_moves_whole_quads(inputs, sizes, batch):
    for kernel in kernels_of(perceptron(*sizes), inputs, batch, 90):
        ptx = checked_ptx(kernel, 90)
        assert re.search(r"ld\.global\.v4\.[fb]32", ptx)
        assert re.search(r"ld\.shared\.v4\.[fb]32", ptx)
        assert not re.search(r"\s(ld|st)\.(v\d\.)?[fubs]\d", ptx), "an access whose address space is not known"
        assert not re.search(r"(ld|st)\.[\w.]*[ub]8", ptx), "an access that is not aligned"


@each_gpu
def test_the_kernels_that_serve_every_network(capability):
    single, double = np.dtype(np.float32), np.dtype(np.float64)
    kernels = [*epoch_kernels(single, GpuTuning().stage_threads), *epoch_kernels(double, GpuTuning().stage_threads)]
    kernels += [tables.table_kernel(tables.convert, np.dtype(np.uint8), single, False)]
    kernels += [tables.table_kernel(tables.convert, single, double, True), tables.table_kernel(tables.survey, single)]
    for kernel in kernels:
        checked_ptx(kernel, capability)


def test_a_kernel_is_no_larger_for_a_deeper_or_a_wider_network():
    def largest(*sizes):
        return max(compiler.emitted(kernel).count("\n") for kernel in kernels_of(perceptron(*sizes), 40, 64, 90))

    assert largest(*[40] * 36) <= 1.1 * largest(*[40] * 18)
    assert largest(20_000, 4, 20_000) <= largest(*[40] * 18)


def test_a_spill_and_a_promoted_number_would_be_caught():
    def hoard(block, address, turns):
        memory = block.memory(address, np.float32)
        totals = [Variable(read(memory, index)) for index in range(150)]
        for turn in span(turns.astype(np.int64)):
            for total in totals:
                total.value *= read(memory, turn)
        for index, total in enumerate(totals):
            memory[index] = (total.value.astype(np.float64) * 0.9).astype(np.float32)

    assert computes_in_float64(checked_ptx(Kernel("hoard", hoard, 32), 80))
    with pytest.raises(AssertionError, match="hoard"):
        checked_ptx(Kernel("hoard", hoard, 1024), 80)


def test_the_disk_cache_is_keyed_on_the_code_and_survives_damage(tmp_path, monkeypatch):
    def storing(number):
        return Kernel("store", lambda block, at, n: block.memory(at, np.int32).store(0, n + number, 4), 32)

    def compiles(kernel, capability=90):
        before = len(made)
        assert compiler.compiled([kernel], capability)[0].startswith(b"\x7fELF")
        return len(made) > before

    made, ptx_of = [], compiler.ptx_of
    monkeypatch.setattr(compiler, "ptx_of", lambda *arguments: made.append(1) or ptx_of(*arguments))
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    assert [compiles(storing(1)), compiles(storing(1))] == [True, False]
    (path,) = tmp_path.rglob("*.cubin")
    for damaged in (b"", path.read_bytes()[:-9], path.read_bytes().replace(b"ELF", b"elf")):
        path.write_bytes(damaged)
        assert [compiles(storing(1)), compiles(storing(1))] == [True, False]
    assert compiles(storing(2))
    assert compiles(storing(1), 120)
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(path))  # a file, so nothing can be written there
    assert [compiles(storing(1)), compiles(storing(1))] == [True, True]
