"""Numbers in messages."""

MAX_DIGITS = 17
"""The significant digits that identify any float64."""


def format_distinct(*values: float, min_digits: int = 6) -> list[str]:
    """Format `values` with the fewest significant digits that keep their differences visible.

    Each value moves by at most a tenth of the smallest gap between two of them.
    """
    gaps = [abs(a - b) for a in values for b in values if a < b]
    tolerance = min(gaps, default=float("inf")) / 10
    for digits in range(min_digits, MAX_DIGITS + 1):
        texts = [f"{value:.{digits}g}" for value in values]
        errors = (abs(float(text) - value) for text, value in zip(texts, values, strict=True))
        if not any(error > tolerance for error in errors):
            break
    return texts
