"""A network as a value in the user's own Numba code."""

import sys
from typing import Any

import numpy as np
from numba import from_dtype, types
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.core.imputils import lower_constant
from numba.extending import NativeValue, intrinsic, models, overload_attribute, overload_method, register_model, unbox

from ..digest import source_digest
from ..plan.layout import LINE_BYTES, Layout, aligned_zeros
from ..plan.ops import record_dtype
from ..plan.stages import Form
from ..staging import Pointer, Value, builder, kernel
from . import routines
from .compilation import entry
from .direct import run_alone
from .job import Job
from .routines import address
from .scanning import bounded, doubles
from .workspace import table

# A call's scratch is on the stack, so that it allocates nothing and any number of threads can call at once.
STACK_BYTES = 192 << 10
LARGEST = sys.float_info.max
_CONSTANTS: set["Predictor"] = set()  # whose addresses compiled code holds

Scaling = tuple[np.ndarray, np.ndarray]


class Predictor:
    """A copy of a network's weights that `@njit` code can call, as an argument or as a global."""

    def __init__(
        self, layout: Layout, parameters: np.ndarray, feature_scaling: Scaling | None, target_scaling: Scaling | None
    ) -> None:
        self.inputs, self.outputs = layout.inputs, layout.width(len(layout.stages))
        self._routine = routines.for_inference(layout, Form(), len(layout.stages), chunk_rows=1)
        scratch_bytes = self._routine.scratch.size * layout.dtype.itemsize
        if LINE_BYTES + scratch_bytes + 8 * (self.inputs + self.outputs) > STACK_BYTES:
            raise ValueError(
                f"the layers are too wide to call from Numba: a row's signals must fit {STACK_BYTES >> 10} KB"
            )
        copy = aligned_zeros(layout.size, layout.dtype)
        copy[...] = parameters
        # Scaling by 1 makes the loop write float64.
        target_scaling = target_scaling or (np.zeros(self.outputs), np.ones(self.outputs))
        self._recipe = (layout, copy, feature_scaling, target_scaling)
        job = Job(
            *(1, 1, 1, 1),
            **self._routine.fields,
            parameters=address(copy),
            scratch=0,
            tallies=0,
            features=table(np.empty((1, self.inputs)), *feature_scaling or ()),
            outputs=table(np.empty((1, self.outputs)), *target_scaling),
        )
        self._jobs = np.array([job], record_dtype(Job, layout.dtype))
        self._table = np.array([address(self._jobs), self.inputs, self.outputs, scratch_bytes], np.int64)
        self._address, self._numba_type_ = address(self._table), _PredictorType(layout.dtype.name, source_digest())

    def predict(self, x: np.ndarray, out: np.ndarray) -> None:
        """Writes the outputs for the row `x` to `out`. Both are one-dimensional, and `out` holds floats."""
        row = np.asarray(x)
        if np.ma.is_masked(x) or row.dtype.kind not in "biuf" or row.ndim != 1:
            raise ValueError("x must be one row of real numbers, none of them masked")
        _predict_from_python(self, row.astype(np.float64), out)

    def __reduce__(self) -> tuple[Any, ...]:
        return Predictor, self._recipe


class _PredictorType(types.Type):
    def __init__(self, dtype: str, digest: str) -> None:
        self.real = np.dtype(dtype)
        super().__init__(f"Predictor({dtype}, {digest[:12]})")  # so that callers cached by another version are missed


@register_model(_PredictorType)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _PredictorType) -> None:
        super().__init__(manager, kind, cgutils.voidptr_t)


@unbox(_PredictorType)
def _unbox(kind: _PredictorType, predictor: Any, boxer: Any) -> NativeValue:
    number = boxer.pyapi.object_getattr_string(predictor, "_address")
    words = boxer.pyapi.long_as_voidptr(number)
    boxer.pyapi.decref(number)
    return NativeValue(words)


@lower_constant(_PredictorType)
def _constant(context: Any, emit: Any, kind: _PredictorType, predictor: Predictor) -> Any:
    _CONSTANTS.add(predictor)
    return context.add_dynamic_addr(emit, predictor._address, "a fastnn predictor")  # which Numba will not cache


@intrinsic
def _words(_: Any, predictor: _PredictorType) -> Any:
    """The address of its job, its inputs, its outputs, and the bytes of its scratch."""
    result = types.CPointer(types.int64)
    return result(predictor), lambda context, emit, _, given: emit.bitcast(given[0], context.get_value_type(result))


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
def _copy_job(job: Any, template: Value) -> None:
    size = cgutils.intp_t(job.layout.itemsize)
    cgutils.raw_memcpy(builder(), job.location.llvm, Pointer.at(template, np.uint8).llvm, size, 1)


@kernel()
def _clear(start: Value, count: Value) -> None:
    cgutils.memset(builder(), Pointer.at(start, np.uint8).llvm, count.llvm, 0)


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


@overload_method(_PredictorType, "predict", jit_options={"fastmath": False, "_nrt": False})
def _predict(self: Any, x: Any, out: Any) -> Any:
    rows = all(isinstance(row, types.Array) and row.ndim == 1 for row in (x, out))
    if not (
        rows and isinstance(x.dtype, types.Float | types.Integer | types.Boolean) and isinstance(out.dtype, types.Float)
    ):
        raise TypingError(f"predict needs a row of real numbers and a row of floats to fill, not {x} and {out}")

    def predict(self: Any, x: Any, out: Any) -> None:
        words, (job, room) = _words(self), _on_stack(self)
        if len(x) != words[1] or len(out) != words[2]:
            raise ValueError("x must have the length predictor.inputs, and out the length predictor.outputs")
        _copy_job(job, words[0])
        job.tallies, job.scratch = room, room + LINE_BYTES
        job.features.address = job.scratch + words[3]
        job.outputs.address = job.features.address + 8 * len(x)
        features, outputs = doubles(job.features.address), doubles(job.outputs.address)
        for column in range(len(x)):
            features[column] = x[column]
        if not bounded(features, len(x), LARGEST):
            raise ValueError("x has a NaN or an infinity")
        _clear(job.tallies, LINE_BYTES + words[3])
        run_alone(job, 0, 1)  # one row packs nothing, so it needs no spare
        if doubles(job.tallies)[0] != 0:
            raise ValueError("x overflows inside the network, which gives NaN")
        for column in range(len(out)):
            out[column] = outputs[column]

    return predict


@entry
def _predict_from_python(predictor: Predictor, x: np.ndarray, out: np.ndarray) -> None:
    predictor.predict(x, out)
