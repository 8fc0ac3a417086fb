"""NumPy's arrays and the scalars of NumPy and pandas, for programs that use them."""

import importlib
import sys
from typing import Any

from tenuto.values.stdlib import portable_zone

_PANDAS_SCALARS = ("NaTType", "NAType", "Timestamp", "Timedelta")


def take_apart(value: Any) -> tuple[str, list[Any]] | None:
    """Its tag and its simpler parts, if it is one of these. `ValueError` gives the fix."""
    kind, numpy = type(value), sys.modules.get("numpy")
    is_array = numpy and (kind is numpy.ndarray or isinstance(value, numpy.generic))
    if is_array and value.dtype.kind in "biufUOMm":
        shape = list(value.shape) if kind.__name__ == "ndarray" else None
        items = value.astype("int64") if value.dtype.kind in "Mm" else value
        return "$numpy", [value.dtype.str, shape, items.tolist()]
    if not is_pandas_scalar(value):
        return None
    zone = portable_zone(getattr(value, "tzinfo", None))
    return "$pandas", [kind.__name__, None if is_missing(value) else value.asm8, zone]


def is_pandas_scalar(value: Any) -> bool:
    kind = type(value)
    return kind.__name__ in _PANDAS_SCALARS and kind.__module__.startswith("pandas")


def is_missing(value: Any) -> bool:
    """Whether it is pandas' `NaT` or `NA`."""
    return is_pandas_scalar(value) and type(value).__name__ in ("NaTType", "NAType")


def _from_numpy(dtype: str, shape: list[int] | None, items: Any) -> Any:
    import numpy

    array = numpy.array(items, dtype)
    return array[()] if shape is None else array.reshape(shape)


def _from_pandas(name: str, amount: Any, zone: Any) -> Any:
    pandas = importlib.import_module("pandas")  # It has no types for an import statement.
    if name == "Timedelta":
        return pandas.Timedelta(amount)
    if name == "Timestamp":
        moment = pandas.Timestamp(amount)
        return moment.tz_localize("UTC").tz_convert(zone) if zone else moment
    return pandas.NaT if name == "NaTType" else pandas.NA


PUT_TOGETHER: dict[str, Any] = {"$numpy": _from_numpy, "$pandas": _from_pandas}
