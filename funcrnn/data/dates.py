"""Checks that the rows of a series are one step of time apart, as far as its index tells.

pandas is imported only here, and only once a frame has been passed.
"""

from __future__ import annotations

from typing import Any

import numpy as np

_DAY = np.timedelta64(1, "D")
_UNEVEN = 1.5  # months differ by a ninth and a change of clocks by less; a missing row doubles a distance
_LONGEST_HOLIDAY = 7  # trading days in a row; exchanges close for up to so many at the lunar new year


def dates_of(index: Any) -> Any:
    """The index as dates or durations, also if it has periods, Python's dates or ISO text. Otherwise None."""
    import pandas as pd

    if isinstance(index, pd.PeriodIndex):
        return index.to_timestamp()
    if index.dtype.kind in "Mm":
        return pd.DatetimeIndex(index) if index.dtype.kind == "M" else index
    if index.inferred_type not in ("string", "date", "datetime"):
        return None
    try:
        return pd.to_datetime(index, format="ISO8601" if index.inferred_type == "string" else None)
    except (ValueError, TypeError):
        return None


def instants(dates: Any) -> np.ndarray:
    """As a NumPy array, in UTC if they have a time zone."""
    return (dates if getattr(dates, "tz", None) is None else dates.tz_convert(None)).to_numpy()


def check_index(index: Any, name: str, by: Any = None, *, was_column: bool = False) -> None:
    """`by` names the series of the frame that this index is one series of. The advice depends on `was_column`."""
    if index.nlevels > 1:
        raise ValueError(
            f"{name} has an index of several levels, {list(index.names)}, and a window must stay in one series. "
            "Name the level that tells the series apart, with `by=`. If the levels spell one date, join them into one."
        )
    dates = dates_of(index)
    if dates is not None and dates.hasnans:
        raise ValueError(f"Some rows of {name} have no date. Drop them, with `frame[frame.index.notna()]`.")
    times = index if dates is None else dates
    if not times.is_unique:
        raise ValueError(_repeated(times[times.duplicated()][0], name, by, is_date=dates is not None))
    is_time = dates is not None or (index.name is not None and index.dtype.kind in "iuf")
    if is_time and not times.is_monotonic_increasing:
        row = int(np.argmax(times[1:] < times[:-1]))
        fix = "If it is one series, call `sort_index()` on it. If it is several, name their column with `by=`."
        if by is not None:
            fix = "Sort the frame by date, with `sort_index()`, or with `sort_values` if the dates are a column."
        raise ValueError(f"The dates of {name} must rise, and {times[row + 1]} comes after {times[row]}. {fix}")
    if dates is not None and (row := _first_break(dates)) is not None:
        raise ValueError(_broken(dates, row, name, by, index.name if was_column else None))


def check_if_regular(table: Any, name: str) -> None:
    """For one sequence, which may be of events at any times. It is checked if most of its dates are evenly spaced."""
    dates = dates_of(table.index) if table.index.nlevels == 1 else None
    if dates is not None and len(distances := np.diff(np.unique(instants(dates)))):
        usual = np.abs(distances / _usual(distances) - 1) < 0.11
        if usual.mean() > 2 / 3:
            check_index(table.index, name)


def _first_break(dates: Any) -> int | None:
    """The first row that is not followed by the next step of time. None if there is none."""
    if len(dates) < 3 or dates.freq is not None:
        return None
    distances = np.diff(instants(dates))
    usual = _usual(distances)
    uneven = (distances >= usual * _UNEVEN) | (distances * _UNEVEN <= usual)
    if uneven.any() and dates.dtype.kind == "M" and (off_hours := _breaks_in_trading(dates, usual)) is not None:
        uneven = off_hours
    return int(uneven.argmax()) if uneven.any() else None


def _breaks_in_trading(dates: Any, usual: np.timedelta64) -> np.ndarray | None:
    """For a series that pauses overnight or at weekends, the rows after which it pauses otherwise. Else None."""
    if usual >= 6 * _DAY:  # weeks and months have no weekends
        return None
    clock = dates.tz_localize(None).to_numpy()
    days = clock.astype("datetime64[D]")
    starts_day = days[1:] != days[:-1]
    hours, slots = np.unique(clock - days, return_inverse=True)
    if starts_day.all():
        misplaced = np.zeros_like(starts_day)
    elif starts_day.sum() >= 2 and len(hours) * usual <= _DAY:
        # Each day opens at the same time and skips none of the usual times. It may close early.
        misplaced = np.where(starts_day, slots[1:] != 0, np.diff(slots) != 1)
    else:
        return None
    is_open = _open_weekdays(dates)
    skipped = np.busday_count(days[:-1], days[1:], is_open.tolist()) - 1
    if is_open.all():  # it has no weekend, and so no holidays or early closings either
        if usual >= _UNEVEN * _DAY:
            return None
        return misplaced | (skipped > 0) | (starts_day & ~starts_day.all() & (slots[:-1] != len(hours) - 1))
    return misplaced | (skipped > _LONGEST_HOLIDAY) if is_open.sum() >= 4 else None


def _open_weekdays(dates: Any) -> np.ndarray:
    """From Monday. In a short series, a weekday that never occurs may just be missing, unless it is the weekend."""
    occurs = np.bincount(dates.day_of_week, minlength=7) > 0
    if dates[-1] - dates[0] >= 21 * _DAY:
        return occurs
    return np.arange(7) < (7 if occurs[5:].any() else 5)


def _usual(distances: np.ndarray) -> Any:
    middle = (len(distances) - 1) // 2
    return np.partition(distances, middle)[middle]


def _repeated(value: Any, name: str, by: Any, *, is_date: bool) -> str:
    start = f"The {'date' if is_date else 'index'} {value} is repeated in {name}, so a window would mix rows."
    if by is not None:
        return f"{start} If more columns tell the series apart, pass them all as `by`. Else merge the repeated rows."
    merge = "merge them with `groupby(level=0).mean()`" if is_date else "renumber them with `reset_index(drop=True)`"
    return (
        f"{start} If it holds several series, name the column that tells them apart with `by=`, or pass a list with "
        f"a frame for each. If the rows are all of one series, {merge}."
    )


def _broken(dates: Any, row: int, name: str, by: Any, column: Any) -> str:
    step = _frequency(dates)
    drop = "reset_index(drop=True)" if column is None else f"drop(columns={column!r})"
    if by is not None:
        frame = "frame" if column is None else f"frame.set_index({column!r})"
        fix = f'`{frame}.groupby({by!r}).resample("{step}").first()`'
    else:
        fix = f'`asfreq("{step}")`, or with `resample("{step}").mean()` if the times are not exact'
    return (
        f"Dates are missing from {name}, or uneven: {dates[row + 1]} comes next after {dates[row]}. A window across "
        f"them would shift time. Add the missing rows, as NaN, with {fix}. "
        f"If the rows are meant to be uneven, drop the dates with `{drop}`."
    )


def _frequency(dates: Any) -> str:
    """pandas's name for the usual distance between the dates."""
    import pandas as pd

    usual = pd.Timedelta(_usual(np.diff(instants(dates))))
    if dates.dtype.kind == "M":
        months = round(usual.days / 30.4)
        if usual.days >= 28 and (dates.is_month_start.all() or dates.is_month_end.all()):
            return f"{months if months > 1 else ''}{'MS' if dates.is_month_start.all() else 'ME'}"
        if usual.days == 1 and dates.day_of_week.max() < 5:
            return "B"
    if usual.days and usual == pd.Timedelta(days=usual.days):
        return "D" if usual.days == 1 else f"{usual.days}D"
    return pd.tseries.frequencies.to_offset(usual).freqstr  # type: ignore
