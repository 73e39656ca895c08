"""Reports how a calibration does on the rows that it was not fitted on."""

from dataclasses import asdict, replace

import numpy as np
from numpy.typing import NDArray

from kvbaton.deciding.fit import MOST_TEMPERATURE, Labels, fit
from kvbaton.deciding.quality import BINS, Quality, measure
from kvbaton.reports.report import Column, Lines, Report, Series, Table
from kvbaton_core.decisions.calibration import Calibration, Floats

HeldOut = NDArray[np.bool_]

_LITTLE_MASS = 0.1
_COLUMNS = (
    Column("probabilities", "probabilities"),
    Column("accuracy", "accuracy", ".1%"),
    Column("brier", "Brier score", ".3f"),
    Column("calibration_error", "calibration error", ".3f"),
)


def calibration_report(
    calibration: Calibration,
    all_raw: Floats,
    all_labels: Labels,
    splits: list[HeldOut],
    label_mass: float,
    warnings: list[str],
) -> Report:
    """Compares raw, calibrated and majority answers on the first split, which the calibration was fitted on."""
    question, held = calibration.question, splits[0]
    raw, labels, fitted_labels = all_raw[held], all_labels[held], all_labels[~held]
    errors = [_error_after_a_fit(calibration, all_raw, all_labels, split) for split in splits if not split.all()]
    shares = np.bincount(fitted_labels, minlength=len(question.options)) / len(fitted_labels)
    candidates = {"raw": raw, "calibrated": calibration.apply(raw), "majority": np.tile(shares, (len(labels), 1))}
    found = {name: measure(each, labels, question.type == "noul") for name, each in candidates.items()}
    before, after, majority = found.values()
    rows = [
        {"probabilities": name} | {column.key: getattr(quality, column.key) for column in _COLUMNS[1:]}
        for name, quality in found.items()
    ]
    if after.brier > before.brier:
        worse = f"The calibration makes the Brier score worse, from {before.brier:.3f} to {after.brier:.3f}."
        warnings = [*warnings, f"{worse} Keep the raw probabilities, or label more rows."]
    notes = {
        "The model's answers say nothing about these labels, so the calibration gives about the same to every text.": (
            calibration.temperature >= MOST_TEMPERATURE
        ),
        "The model does no better than always giving the commonest label. Reword the question, or use a larger one.": (
            after.accuracy <= majority.accuracy
        ),
        f"The labels held {label_mass:.1%} of the model's probability, so it would rather have said something else.": (
            label_mass < _LITTLE_MASS
        ),
        f"{np.count_nonzero(shares == 0)} of the options had no row to be fitted on, and will hardly be chosen.": (
            not shares.all()
        ),
        f"The calibration error is taken over {BINS} bins of equal width. The Brier score runs from 0 to 2.": True,
    }
    return Report(
        command="calibrate",
        verdict=[
            f"The calibration error of {calibration.id} is {after.calibration_error:.3f}, "
            f"against {before.calibration_error:.3f} raw.",
            f"Over {len(errors)} splits of the rows it runs from {min(errors):.3f} to {max(errors):.3f}, "
            f"with a mean of {np.mean(errors):.3f}.",
            f"Accuracy is {after.accuracy:.1%}, against {majority.accuracy:.1%} for always giving the commonest label.",
        ],
        basis=f"Measured with {calibration.model} on {len(labels)} held-out rows, after a fit on {len(fitted_labels)}.",
        tables=[Table("Held-out rows", _COLUMNS, rows)],
        plots=[_reliability(before, after, question.type == "noul")],
        warnings=warnings,
        notes=[note for note, applies in notes.items() if applies],
        data={
            "id": calibration.id,
            "model": calibration.model,
            "temperature": calibration.temperature,
            "fitted_rows": len(fitted_labels),
            "held_out_rows": len(labels),
            "label_mass": label_mass,
            "calibration_error_by_split": errors,
        }
        | {name: asdict(quality) for name, quality in found.items()},
    )


def _error_after_a_fit(calibration: Calibration, raw: Floats, labels: Labels, held: HeldOut) -> float:
    temperature, bias = fit(raw[~held], labels[~held])
    calibrated = replace(calibration, temperature=temperature, bias=bias).apply(raw[held])
    return measure(calibrated, labels[held], calibration.question.type == "noul").calibration_error


def _reliability(raw: Quality, calibrated: Quality, yes_or_no: bool) -> Lines:
    def series(name: str, quality: Quality) -> Series:
        errors = [(each.claimed * (1 - each.claimed) / each.rows) ** 0.5 for each in quality.bins]
        return Series(name, [(each.claimed, each.observed) for each in quality.bins], errors)

    return Lines(
        title="Reliability on held-out rows, with one standard error",
        x_label="probability of yes" if yes_or_no else "probability of the likeliest option",
        y_label="share that were yes" if yes_or_no else "share that were right",
        series=[
            series("raw", raw),
            series("calibrated", calibrated),
            Series("perfect", [(0, 0), (1, 1)], predicted=True),
        ],
    )
