"""What becomes of the rare inputs that are far louder or quieter than the rest. They may be real data."""

import warnings
from contextlib import suppress

from gpuq.quantizer.calibration import Trial
from gpuq.quantizer.fallback import RUINOUS_ERROR, TOLERATED_ERROR

# An outlier may be corrupt after all, so it may raise the other inputs' error only to ResNet-34's level.
_AFFORDABLE = 0.05
# A warning names this many inputs.
_NAMED = 8


def with_outliers(trial: Trial) -> tuple[Trial, int]:
    """A trial that also serves the outliers, if the other inputs can afford it, and how many are left out."""
    calibration = trial.calibration
    outliers = calibration.sample.outliers
    allowed = max(TOLERATED_ERROR, trial.error)

    def wrong(tried: Trial) -> list[int]:
        return [place for place, chunk in outliers.items() if tried.error_on(chunk) > allowed]

    if not (places := wrong(trial)):
        return trial, 0
    for chunk in outliers.values():
        calibration.widen_ranges(chunk)
    with suppress(ValueError):  # the float model overflows on an outlier
        wider = calibration.attempt(trial.plan)
        if wider.error <= max(_AFFORDABLE, trial.error) and not wrong(wider):
            return wider, 0
    warnings.warn(
        f"{len(places)} of {calibration.sample.seen} calibration inputs were left out as corrupt, counting "
        f"from 0: {places[:_NAMED]}. They are so much louder than the rest that int8 cannot hold both, and "
        "the model clips inputs like them. If they are real, bring the inputs to one level",
        stacklevel=4,
    )
    return trial, len(places)


def warn_of_silence(trial: Trial) -> None:
    if trial.error_in_silence > RUINOUS_ERROR:
        warnings.warn(
            "a rare few calibration inputs are so much quieter than the rest that int8 cannot hold both. "
            "They were taken for silence, and their results are close to 0 but otherwise wrong. If they "
            "matter, bring the inputs to one level",
            stacklevel=4,
        )
