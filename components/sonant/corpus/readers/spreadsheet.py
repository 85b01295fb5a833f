"""Excel and OpenDocument workbooks, as rows of strings."""

import datetime
from pathlib import Path
from typing import Any

from sonant.errors import SonantError
from sonant.utils.text_files import MAX_DOCUMENT_BYTES, make_size_error

SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def is_spreadsheet(path: Path) -> bool:
    return path.suffix.lower() in SPREADSHEET_SUFFIXES and path.is_file()


def read_sheets(path: Path) -> dict[str, list[list[str]]]:
    """The rows of each visible worksheet. Formulas give their stored results, and macros are not run."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    try:
        if path.stat().st_size > MAX_DOCUMENT_BYTES:
            raise make_size_error(path, MAX_DOCUMENT_BYTES)
        # A file object, so that the format is detected from the contents and not from the suffix.
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as workbook:
            return {
                sheet.name: _read_rows(workbook, sheet.name)
                for sheet in workbook.sheets_metadata
                if sheet.typ == SheetTypeEnum.WorkSheet and sheet.visible == SheetVisibleEnum.Visible
            }
    except (CalamineError, OSError) as error:
        raise SonantError(f"cannot read {path} as a spreadsheet: {error}") from error


def _read_rows(workbook: Any, name: str) -> list[list[str]]:
    from python_calamine import MergedCellsNotSupported

    try:
        sheet = workbook.get_sheet_by_name(name, load_merged_cells=True)
        merged_ranges = sheet.merged_cell_ranges
    except MergedCellsNotSupported:  # ODS
        sheet, merged_ranges = workbook.get_sheet_by_name(name, load_merged_cells=False), []
    rows = [list(map(_format_cell, row)) for row in sheet.to_python(skip_empty_area=False)]
    # A cell merged over several rows applies to each of them.
    for (first_row, column), (last_row, _) in merged_ranges:
        for row in rows[first_row + 1 : last_row + 1]:
            row[column : column + 1] = rows[first_row][column : column + 1]
    return rows


def _format_cell(value: Any) -> str:
    if isinstance(value, datetime.timedelta):
        return f"0:{value.total_seconds()}"  # a clock time, whatever unit the column's name has
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)
