"""A network as a value in the user's own Numba code."""

import ctypes
import os
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import from_dtype, njit, types
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.core.imputils import lower_constant
from numba.extending import (
    NativeValue,
    box,
    intrinsic,
    models,
    overload_attribute,
    overload_method,
    register_model,
    unbox,
)

from ..digest import source_digest
from ..graph.tensors import Graph
from ..memory import LINE_BYTES, address, aligned_zeros, record_dtype
from ..staging import Pointer, Value, builder, kernel
from . import program
from .binning import RAMP, position
from .compilation import entry
from .epochs import run_alone
from .job import Job, UserArray
from .scanning import bounded, doubles
from .schedule.batching import Form

# A call allocates nothing, and any number of threads can call at once. A small network's scratch is on the stack.
# A wider one, which could overflow a thread's stack, borrows one of the predictor's buffers: a flag, then the scratch.
STACK_BYTES = 4 << 10
BUFFERS = 63 + 2 * (os.cpu_count() or 1)  # only those that are used take memory
LARGEST = sys.float_info.max
DONE, WRONG_LENGTH, NOT_FINITE, OVERFLOWED = range(4)
ERRORS = {
    WRONG_LENGTH: "x must have the length predictor.inputs, and out the length predictor.outputs",
    NOT_FINITE: "x has a NaN or an infinity",
    OVERFLOWED: "x overflows inside the network, which gives NaN",
}
_CONSTANTS: set["NumbaValue"] = set()  # whose addresses compiled code holds

Scaling = tuple[np.ndarray, np.ndarray]


class Member(NamedTuple):
    graph: Graph
    parameters: np.ndarray
    features: Scaling | None
    targets: Scaling | None
    # If it encodes its row: a `binning.RAMP` for each cell, and their knots.
    ramps: np.ndarray | None = None
    knots: np.ndarray | None = None


class NumbaValue:
    """The mean of some networks."""

    def __init__(self, inputs: int, members: Sequence[Member]) -> None:
        graph = members[0].graph
        self.inputs, self.outputs = inputs, graph.output.width
        programs = [program.for_inference(x.graph, Form(), x.graph.output, None, chunk_rows=1) for x in members]
        scratch_bytes = max(steps.scratch.size for steps in programs) * graph.dtype.itemsize
        cells = max(member.graph.features.width for member in members)
        room_bytes = LINE_BYTES + scratch_bytes + 8 * (cells + 2 * self.outputs)
        buffer_bytes = (room_bytes // LINE_BYTES + 2) * LINE_BYTES if room_bytes > STACK_BYTES else 0
        self._buffers = aligned_zeros(BUFFERS * buffer_bytes, np.uint8)
        unscaled = (np.zeros(self.outputs), np.ones(self.outputs))  # which makes the interpreter write float64
        jobs = (type(programs[0].blank_job) * len(members))()
        for index, (member, steps) in enumerate(zip(members, programs, strict=True)):
            jobs[index] = program.Workspace(steps, member.parameters).job(1, 1, 1, 1)  # a call brings its own scratch
            jobs[index].features = UserArray.of(np.empty((1, member.graph.features.width)), member.features)
            jobs[index].outputs = UserArray.of(np.empty((1, self.outputs)), member.targets or unscaled)
        self._held, pool = (jobs, programs, members, unscaled), (address(self._buffers), BUFFERS, buffer_bytes)
        words = [ctypes.addressof(jobs), self.inputs, self.outputs, scratch_bytes, *pool, len(members)]
        words += [word for x in members for word in (x.graph.features.width, address(x.ramps), address(x.knots))]
        self._table = np.array(words, np.int64)
        self.address, self._numba_type_ = address(self._table), _PredictorType(graph.dtype.name, source_digest())

    def predict(self, x: np.ndarray, out: np.ndarray) -> None:
        """Writes the outputs for the row `x` to `out`. Both are one-dimensional, and `out` holds floats."""
        row = np.asarray(x)
        if np.ma.is_masked(x) or row.dtype.kind not in "biuf" or row.ndim != 1:
            raise ValueError("x must be one row of real numbers, none of them masked")
        _predict_from_python(self, row.astype(np.float64), out)


class _PredictorType(types.Type):
    def __init__(self, dtype: str, digest: str) -> None:
        self.real = np.dtype(dtype)
        super().__init__(f"Predictor({dtype}, {digest[:12]})")  # so that callers cached by another version are missed


@register_model(_PredictorType)
class _Model(models.StructModel):
    """`owner` is Numba's counted reference to the Python object, so that a jitclass or a typed list keeps it alive."""

    def __init__(self, manager: Any, kind: _PredictorType) -> None:
        owner, words = types.MemInfoPointer(types.voidptr), types.CPointer(types.int64)
        super().__init__(manager, kind, [("owner", owner), ("object", types.voidptr), ("words", words)])


def _native(context: Any, emit: Any, kind: _PredictorType, **pointers: Any) -> Any:
    """A predictor as compiled code holds it. A pointer that is not given is null."""
    value = cgutils.get_null_value(context.get_value_type(kind))
    for name, pointer in pointers.items():
        index = context.data_model_manager[kind].get_field_position(name)
        value = emit.insert_value(value, emit.bitcast(pointer, value.type.elements[index]), index)
    return value


@unbox(_PredictorType)
def _unbox(kind: _PredictorType, predictor: Any, boxer: Any) -> NativeValue:
    number = boxer.pyapi.object_getattr_string(predictor, "address")
    pointers = {"object": predictor, "words": boxer.pyapi.long_as_voidptr(number)}
    boxer.pyapi.decref(number)
    if boxer.context.enable_nrt:  # code without reference counts would never release it
        pointers["owner"] = boxer.pyapi.nrt_meminfo_new_from_pyobject(pointers["words"], predictor)
    return NativeValue(_native(boxer.context, boxer.builder, kind, **pointers))


@box(_PredictorType)
def _box(kind: _PredictorType, value: Any, boxer: Any) -> Any:
    predictor = boxer.context.make_helper(boxer.builder, kind, value).object
    boxer.pyapi.incref(predictor)
    if boxer.context.enable_nrt:
        boxer.context.nrt.decref(boxer.builder, kind, value)
    return predictor


@lower_constant(_PredictorType)
def _constant(context: Any, emit: Any, kind: _PredictorType, predictor: NumbaValue) -> Any:
    _CONSTANTS.add(predictor)
    # Numba does not cache code that holds a dynamic address.
    held, words = (
        context.add_dynamic_addr(emit, at, "a fastnn predictor") for at in (id(predictor), predictor.address)
    )
    return _native(context, emit, kind, object=held, words=words)


@intrinsic
def _words(_: Any, predictor: _PredictorType) -> Any:
    """The jobs' address; inputs; outputs; scratch's bytes; the buffers' address, count and bytes; how many jobs.

    Then, for each job, its features' width and the addresses of its ramps and its knots.
    """
    signature = types.CPointer(types.int64)(predictor)
    return signature, lambda context, emit, _, given: context.make_helper(emit, predictor, given[0]).words


@intrinsic
def _on_stack(_: Any, predictor: _PredictorType) -> Any:
    """Room for a job, and the address of `STACK_BYTES` more. Not staged, because the room must be the caller's."""
    result = types.Tuple([from_dtype(record_dtype(Job, predictor.real)), types.int64])

    def allocate(context: Any, emit: Any, *_: Any) -> Any:
        job = cgutils.alloca_once(emit, context.get_data_type(result[0]))
        room = cgutils.alloca_once(emit, cgutils.int8_t, STACK_BYTES)
        job.align = room.align = LINE_BYTES
        return context.make_tuple(emit, result, [job, emit.ptrtoint(room, cgutils.intp_t)])

    return result(predictor), allocate


@kernel()
def _copy_job(job: Any, templates: Value, index: Value) -> None:
    template, size = Pointer.at(templates + index * job.layout.itemsize, np.uint8), cgutils.intp_t(job.layout.itemsize)
    cgutils.raw_memcpy(builder(), job.location.llvm, template.llvm, size, 1)


@kernel(types.int64)
def _address_of(job: Any) -> Value:
    return job.location.address


@kernel(from_dtype(RAMP))
def _ramp_at(ramps: Value, index: Value) -> Pointer:
    return Pointer.at(ramps + index * RAMP.itemsize, np.uint8)


@kernel()
def _clear(start: Value, count: Value) -> None:
    cgutils.memset(builder(), Pointer.at(start, np.uint8).llvm, count.llvm, 0)


@kernel(types.boolean)
def _claim(flag: Value) -> Value:
    """Raises the flag, and says whether it was down."""
    word = builder().inttoptr(flag.llvm, cgutils.intp_t.as_pointer())
    return Value(builder().atomic_rmw("xchg", word, cgutils.intp_t(1), "acquire"), np.dtype(np.int64)) == 0


@kernel()
def _release(flag: Value) -> None:
    builder().store_atomic(cgutils.intp_t(0), builder().inttoptr(flag.llvm, cgutils.intp_t.as_pointer()), "release", 8)


@overload_attribute(_PredictorType, "inputs")
def _inputs(self: Any) -> Any:
    def get(self: Any) -> Any:
        return _words(self)[1]

    return get


@overload_attribute(_PredictorType, "outputs")
def _outputs(self: Any) -> Any:
    def get(self: Any) -> Any:
        return _words(self)[2]

    return get


@njit(_nrt=False, fastmath=False, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
def _predict_row(self: Any, x: Any, out: Any) -> int:
    words, (job, room) = _words(self), _on_stack(self)
    if len(x) != words[1] or len(out) != words[2]:
        return WRONG_LENGTH
    if words[6]:
        index = room >> 12  # by its stack's address, a thread keeps to one buffer, which stays in its cache
        while not _claim(words[4] + index % words[5] * words[6]):
            index += 1
        room = words[4] + index % words[5] * words[6] + LINE_BYTES
    results = room + LINE_BYTES + words[3]
    row = results + 16 * len(out)
    outputs, totals, features = doubles(results), doubles(results + 8 * len(out)), doubles(row)
    outcome, member = DONE, 0
    while outcome == DONE and member < words[7]:
        width, ramps, knots = words[8 + 3 * member], words[9 + 3 * member], words[10 + 3 * member]
        for cell in range(width):
            if ramps:
                ramp = _ramp_at(ramps, cell)
                features[cell] = position(np.float64(x[ramp.source]), doubles(knots), ramp.first, ramp.count, ramp.gap)
            else:
                features[cell] = x[cell]
        if not bounded(features, width, LARGEST):
            outcome = NOT_FINITE
            break
        _copy_job(job, words[0], member)
        job.tallies, job.scratch, job.features.address, job.outputs.address = room, room + LINE_BYTES, row, results
        _clear(job.tallies, LINE_BYTES + words[3])
        run_alone(_address_of(job), 0, 1)  # one row packs nothing, so it needs no spare
        outcome = DONE if doubles(job.tallies)[0] == 0 else OVERFLOWED
        for column in range(len(out)):
            totals[column] = outputs[column] + totals[column] if member else outputs[column]
        member += 1
    if outcome == DONE:
        share = 1 / words[7]
        for column in range(len(out)):
            out[column] = totals[column] * share
    if words[6]:
        _release(room - LINE_BYTES)
    return outcome


@intrinsic
def _checked_call(_: Any, predictor: _PredictorType, x: Any, out: Any) -> Any:
    """Raises in the caller's own code. Around a function that may raise, Numba would count references at each call."""

    def call(context: Any, emit: Any, signature: Any, given: Any) -> Any:
        compiled = _predict_row.get_compile_result(types.int64(*signature.args))
        context.add_linking_libs([compiled.library])
        function = context.declare_function(emit.module, compiled.fndesc)
        # Inlined, each place that calls it would add its room to the caller's stack.
        _, outcome = context.call_conv.call_function(emit, function, types.int64, signature.args, given, ("noinline",))
        for code, message in ERRORS.items():
            with cgutils.if_unlikely(emit, emit.icmp_signed("==", outcome, outcome.type(code))):
                with emit.if_then(emit.not_(context.call_conv.check_try_status(emit).in_try)):
                    context.call_conv.return_user_exc(emit, ValueError, (message,))
                # In a `try` block, that would jump past the release of the arguments.
                context.compile_internal(emit, _raising(message), types.none(), [])
        return context.get_dummy_value()

    return types.none(predictor, x, out), call


def _raising(message: str) -> Any:
    def fail() -> None:
        raise ValueError(message)

    return fail


@overload_method(_PredictorType, "predict", inline="always")
def _predict(self: Any, x: Any, out: Any) -> Any:
    rows = all(isinstance(row, types.Array) and row.ndim == 1 for row in (x, out))
    if not (
        rows and isinstance(x.dtype, types.Float | types.Integer | types.Boolean) and isinstance(out.dtype, types.Float)
    ):
        raise TypingError(f"predict needs a row of real numbers and a row of floats to fill, not {x} and {out}")

    def predict(self: Any, x: Any, out: Any) -> None:
        _checked_call(self, x, out)

    return predict


@entry
def _predict_from_python(predictor: NumbaValue, x: np.ndarray, out: np.ndarray) -> None:
    predictor.predict(x, out)
