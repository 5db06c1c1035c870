"""Writing a report, and making it again from a run's folder."""

import os
from pathlib import Path
from typing import Any

import pandas as pd

from jreg import checks, files, record, storage
from jreg.report.findings import Findings
from jreg.results import Results
lazy from jreg.report.page import render


def rebuild(
    folder: str | os.PathLike[str], file: str | os.PathLike[str] | None = None, **options: Any
) -> Path:
    """Make a saved run's report again, with no need of its recipe or its data.

    `options` replace the options of its summary, such as `metric`. The default `file` is its own.
    """
    results, findings = _open(Path(folder), options)
    versions = storage.read_manifest(Path(folder))["versions"]
    path = Path(file) if file else storage.get_report_path(Path(folder))
    return write_page(results, findings, path, versions)


def saved_summary(folder: str | os.PathLike[str], **options: Any) -> pd.DataFrame:
    """The summary of a saved run's report, with any test scores. `options` are as for `rebuild`."""
    results, findings = _open(Path(folder), options)
    return results.summarize(findings.tested, **findings.options)


def saved_conclusion(folder: str | os.PathLike[str], **options: Any) -> str:
    """The sentences that lead a saved run's report. `options` are as for `rebuild`."""
    results, findings = _open(Path(folder), options)
    return results.conclude(findings.tested, **findings.options)


def write_page(results: Results, findings: Findings, file: Path, versions: Any = None) -> Path:
    return write_html(file, render(results, findings, versions or storage.versions()))


def write_html(file: Path, page: str) -> Path:
    if file.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"a report is written to an .html file, which {file} is not")
    _replace(file, page)
    return file


def write_into(results: Results, findings: Findings, folder: Path) -> None:
    page = render(results, findings, storage.read_manifest(folder)["versions"])
    for name, text in {storage.REPORT: page, storage.FINDINGS: findings.to_json()}.items():
        if storage.is_foreign_report(folder / name):
            checks.notice(f"{folder / name} was not written by jreg, so it is not replaced")
        else:
            _replace(folder / name, text)


def _open(folder: Path, options: dict[str, Any]) -> tuple[Results, Findings]:
    results, findings = Results(record.read(folder)[0]), Findings.read(folder) or Findings({})
    return results, findings.asking(options)


def _replace(file: Path, text: str) -> None:
    """Write a whole file or leave the old one."""
    content = text.encode(errors="replace")
    if file.is_file() and file.read_bytes() == content:
        return
    with files.replacing(file) as draft:
        draft.write(content)
