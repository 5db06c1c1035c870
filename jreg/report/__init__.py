"""One self-contained HTML page about a run. Matplotlib and Jinja load when one is written."""

from jreg.report.files import rebuild, saved_conclusion, saved_summary, write_into, write_page
from jreg.report.findings import Findings

__all__ = ["Findings", "rebuild", "saved_conclusion", "saved_summary", "write_into", "write_page"]
