"""What a report needs beside a run's tables. A run's folder keeps it, as it keeps no rows."""

import base64
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import safetensors

from jreg import storage
from jreg.ensembles import Diagnosis
from jreg.ensembles.measures import Calibration
from jreg.results import Tested
from jreg.statistics import RowSamples
from jreg.training import stacking

_ARRAYS = "safetensors in base 64"


class Findings(NamedTuple):
    options: Mapping[str, Any]  # of the summary: its metric, baseline and so on
    tested: Tested | None = None
    diagnosis: Diagnosis | None = None
    settings: int = 1  # how many of the best make up the ensemble that was diagnosed

    def asking(self, options: Mapping[str, Any]) -> Findings:
        """The same findings under other options. A new grouping has no use for the old baseline."""
        stale = {"baseline": None} if "by" in options else {}
        return self._replace(options={**self.options, **stale, **options})

    def to_json(self) -> str:
        def plain(value: Any) -> Any:
            if isinstance(value, RowSamples):
                fields, arrays = value.to_stored()
                return fields | {
                    _ARRAYS: base64.b64encode(stacking.serialize_arrays(arrays)).decode()
                }
            return value.to_dict("split") if isinstance(value, pd.DataFrame) else value.item()

        return json.dumps(self._asdict(), default=plain)

    @classmethod
    def read(cls, folder: Path) -> Findings | None:
        """Those that were saved with the run in `folder`, if any."""
        if not (path := folder / storage.FINDINGS).exists() or storage.is_foreign_report(path):
            return None

        def revived(value: dict[str, Any]) -> Any:
            if _ARRAYS in value:
                arrays = stacking.deserialize_arrays(base64.b64decode(value[_ARRAYS]))
                return RowSamples.from_stored(value, arrays)
            return pd.DataFrame(**value) if set(value) == {"index", "columns", "data"} else value

        try:
            found = cls(**json.loads(path.read_bytes(), object_hook=revived))
            diagnosis = found.diagnosis and Diagnosis(*found.diagnosis)
            if diagnosis and diagnosis.calibration:
                diagnosis = diagnosis._replace(calibration=Calibration(*diagnosis.calibration))
            return found._replace(
                tested=found.tested and Tested(*found.tested), diagnosis=diagnosis
            )
        except (ValueError, TypeError, safetensors.SafetensorError) as error:
            raise ValueError(f"{path} is damaged; remove it to open the run: {error}") from None
