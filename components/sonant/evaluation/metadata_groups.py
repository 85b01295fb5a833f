"""Groups utterances by the values of their metadata columns."""

from collections.abc import Iterable
from itertools import islice

import numpy as np
import pandas as pd

MAX_METADATA_GROUPS = 40

_MAX_METADATA_COLUMNS = 12
_MAX_NUMERIC_VALUES = 8  # more are binned into quartiles


def assign_metadata_groups(columns: Iterable[tuple[object, pd.Series]]) -> dict[str, pd.Series]:
    """Maps each column to the group name of each utterance. Omits constant and id-like columns."""
    groups = {}
    for column, values in columns:
        numbers = pd.to_numeric(values, errors="coerce")
        if np.isfinite(numbers).sum() == values.count() and numbers.nunique() > _MAX_NUMERIC_VALUES:
            quartiles = numbers.groupby(pd.qcut(numbers, 4, labels=False, duplicates="drop"))
            values = quartiles.transform(lambda group: f"{group.min():g} to {group.max():g}")
        names = values.astype(object).where(values.notna(), "(not given)")
        if names.nunique() > 1 and values.nunique() <= max(2, 0.75 * values.count()):
            groups[str(column)] = names
    return dict(islice(groups.items(), _MAX_METADATA_COLUMNS))
