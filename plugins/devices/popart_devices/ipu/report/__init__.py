"""A prediction as text, as a page and as a trace."""

from __future__ import annotations

import json
import os

from popart.plugin import replacing
from popart_devices.ipu.prediction import Prediction
from popart_devices.ipu.report.page import page
from popart_devices.ipu.report.text import summary
from popart_devices.ipu.report.trace import trace


class Profile(Prediction):
    def __str__(self) -> str:
        return summary(self)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """One page, which loads nothing and runs no script."""
        with replacing(path) as file:
            file.write(page(self).encode(errors="backslashreplace"))

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """In the Trace Event Format, which Perfetto opens."""
        with replacing(path) as file:
            file.write(json.dumps(trace(self)).encode())
