"""What windows mean to the model that is trained on them, and the errors for data that would mean something else."""

from __future__ import annotations

import dataclasses
from typing import Any

from funcrnn.data.arrays import is_pandas
from funcrnn.data.series import feature_names, source_columns
from funcrnn.display import shortened

_TRAINED = "The model was trained on windows"


@dataclasses.dataclass(frozen=True, kw_only=True)
class WindowSettings:
    """Plain JSON values; docs/file-format.md lists them. Whatever is None is unknown, and agrees with anything.

    The length of a window is not among them, since a recurrent model reads any length.

    Attributes:
        features: The name of each feature. `scaled`, `future` and `targets` are positions among the features.
        other_targets: The names of the targets, if they are not among the features.
    """

    features: list[str] | None
    scaled: list[int]
    future: list[int]
    horizon: int | None
    gap: int | None
    targets: list[int] | None
    other_targets: list[str] | None

    def of_inputs(self) -> WindowSettings:
        """Only what changes the inputs. A loss of the user's may use the targets in any way, such as step by step."""
        ahead = {} if self.future else {"horizon": None, "gap": None}
        return dataclasses.replace(self, targets=None, other_targets=None, **ahead)

    def of_forecasts(self) -> WindowSettings:
        """What changes the inputs, the units of the outputs, or the dates that they are given."""
        return self if self.scaled else dataclasses.replace(self.of_inputs(), gap=self.gap)

    def check_windows(self, given: WindowSettings, name: str) -> None:
        """Refuses windows, called `name`, that a model which was trained on these would misread."""
        self._check_features(given.features, name)
        own, theirs = self._arguments(), given._arguments()
        fields = [field for field in own if _differ(getattr(self, field), getattr(given, field))]
        if fields == ["scaled"] and self.scaled and given.scaled:
            raise ValueError(
                f"{_TRAINED} that scale the columns {self._named(self.scaled)}, and {name} scale "
                f"{given._named(given.scaled)}. Boolean columns are not scaled, so give each the type that it had."
            )
        if fields:
            before, now = (", ".join(arguments[field] for field in fields) for arguments in (own, theirs))
            raise ValueError(
                f"{_TRAINED} with `{before}`, and {name} have `{now}`. Pass `window_batches` the same settings."
            )

    def check_inputs(self, xs: Any) -> None:
        """The same for inputs that are no windows: a frame, an array, or a list of those."""
        for frame in filter(is_pandas, xs if isinstance(xs, list) else [xs]):
            self._check_features(feature_names(source_columns(frame)), "the inputs")
            if self.future:
                raise ValueError(self._needs_windows("future"))
        if self.scaled:
            raise ValueError(self._needs_windows("scaled"))

    def _check_features(self, given: list[str] | None, name: str) -> None:
        """A single series may have any name."""
        if self.features is None or given in (None, self.features) or len(self.features) == len(given or ()) == 1:
            return
        fix = "Select or rename them to match. A categorical column needs the same categories, in the same order."
        if sorted(self.features) == sorted(given or ()):
            fix = "Put the columns, and the categories of each, in that order."
        raise ValueError(f"{_TRAINED} of the columns {_shown(self.features)}, and {name} have {_shown(given)}. {fix}")

    def _needs_windows(self, field: str) -> str:
        return (
            f"{_TRAINED} with `{self._arguments()[field]}`, and these inputs are no windows. Pass it "
            "`fr.window_batches` with the same settings. To forecast past the end of a series, first add an empty row "
            "for each step of the horizon. For inputs that you have prepared yourself, use `fr.unroll`."
        )

    def _arguments(self) -> dict[str, str]:
        """Each field, as the argument of `window_batches` that sets it."""
        return {
            "scaled": f"scale={bool(self.scaled)}",
            "future": f"future={self._named(self.future)}",
            "horizon": f"horizon={self.horizon}",
            "gap": f"gap={self.gap}",
            "targets": f"targets={self._named(self.targets)}",
            "other_targets": f"targets=frame[{_shown(self.other_targets)}]",
        }

    def _named(self, places: list[int] | None) -> str:
        names = dict(enumerate(self.features or ()))
        return _shown([names.get(place, place) for place in places] if places else None)


def _differ(first: Any, second: Any) -> bool:
    return first is not None and second is not None and first != second


def _shown(names: Any) -> str:
    return shortened(repr(names), 400)
