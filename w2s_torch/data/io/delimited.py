"""Read CSV, TSV and workbooks into columns of strings, without inferring their types."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray
lazy from python_calamine import CalamineWorkbook, SheetVisibleEnum

from w2s_torch.data.error_context import ErrorContext, MissingColumnError, format_values
from w2s_torch.utils.errors import InputError

_DELIMITERS = ",\t;|"
_MAX_TITLE_LINES = 30
_MAX_NAME_LENGTH = 1000
_MAX_ROW_BYTES = 2**28
_TOTAL_TITLE = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)
_QUOTED_CELL = rb'"(?:[^"]++|"")*+"'


@dataclass(frozen=True)
class TableOptions:
    """How to read a table.

    Attributes:
        origin: The context for error messages.
        is_requested: Returns whether the caller needs the column of a given name.
        encoding: The text encoding of a CSV, TSV or JSON file.
        header: The column names of a CSV file, TSV file or worksheet that has no header.
        keep_empty_rows: Whether rows of empty cells and repeated headers count as rows.
    """

    origin: ErrorContext
    is_requested: Callable[[str], bool]
    encoding: str = "utf-8-sig"
    header: Sequence[str] | None = None
    keep_empty_rows: bool = False


class _Header(NamedTuple):
    """A header's names, the number of lines through it, and its number of requested names."""

    names: list[str]
    line_count: int = 0
    match_count: int = 0


def read_delimited(content: bytes, suffix: str, options: TableOptions) -> pa.Table:
    """Parse delimited text with pyarrow.

    The header is the first line with the most requested names, under any of the delimiters.

    Args:
        content: The file, in UTF-8.
        suffix: The file's suffix, which decides between equally good delimiters.
        options: How to read the table.

    Returns:
        A table of strings.

    Raises:
        InputError: If there is no header or no row, a quote is not closed, or a row has the
            wrong number of cells.
    """
    file = options.origin.file
    lines = list(islice(_open_text(content), _MAX_TITLE_LINES))
    if not (first_line := next((line for line in lines if line.strip()), None)):
        raise InputError(f"{file} is empty.")
    delimiters = sorted(
        _DELIMITERS, key=lambda candidate: candidate != ("," if suffix == ".csv" else "\t")
    )
    if options.header is None:
        headers = {}
        for candidate in delimiters:
            headers[candidate] = _find_header(
                (_split_line(line, candidate) for line in lines), options
            )
            if headers[candidate].match_count > 1:
                lines = lines[: headers[candidate].line_count]  # later lines are data
        delimiter = min(headers, key=lambda candidate: _rank_header(headers[candidate]))
        if not (header := headers[delimiter]).match_count:
            raise _build_header_error(_split_line(first_line, delimiter), options.origin)
    else:
        header = _Header(list(options.header))
        delimiter = min(
            delimiters,
            key=lambda candidate: len(_split_line(first_line, candidate)) != len(header.names),
        )
    body = content[len("".join(lines[: header.line_count]).encode()) :]
    if not body or body.isspace():
        raise InputError(f"{file} has a header and no rows.")
    parse = _parse_tab_separated if delimiter == "\t" and b'"' in body else _parse_quoted
    return _drop_filler_rows(parse(body, delimiter, header, file), header.names, options)


def read_workbook(content: bytes, options: TableOptions) -> pa.Table:
    """Read the visible worksheet whose header has the most requested names.

    Args:
        content: The bytes of an Excel or OpenDocument workbook.
        options: How to read the table.

    Returns:
        A table of strings.

    Raises:
        InputError: If no worksheet has a header, or several match equally well.
    """
    workbook = CalamineWorkbook.from_filelike(io.BytesIO(content))
    sheets = {
        sheet.name: [list(map(_format_cell, row)) for row in cells]
        for sheet in workbook.sheets_metadata
        if sheet.visible == SheetVisibleEnum.Visible
        and (cells := workbook.get_sheet_by_name(sheet.name).to_python())
    }
    if not sheets:
        raise InputError(f"{options.origin.file} is empty.")
    headers = {
        name: _Header(list(options.header))
        if options.header
        else _find_header(rows[:_MAX_TITLE_LINES], options)
        for name, rows in sheets.items()
    }
    match_count = max(header.match_count for header in headers.values())
    name, *tied_names = (name for name in headers if headers[name].match_count == match_count)
    header, rows = headers[name], sheets[name]
    if not header.names:
        raise _build_header_error(rows[0], options.origin)
    if tied_names:
        problem = f"the worksheets {format_values([name, *tied_names])} each contain a table."
        raise options.origin.make_error(None, f"{problem} Save one of them as a separate file.")
    if options.header and len(header.names) != len(rows[0]):
        problem = f"{options.origin.format_key('header')} has {len(header.names)} names"
        raise options.origin.make_error(
            None, f"{problem} for {len(rows[0])} columns. Name each one."
        )
    columns = [
        pa.array([row[index] for row in rows[header.line_count :]], pa.large_string())
        for index in range(len(header.names))
    ]
    return _drop_filler_rows(pa.table(columns, header.names), header.names, options)


def _format_cell(value: Any) -> str:
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _open_text(content: bytes) -> io.TextIOWrapper:
    csv.field_size_limit(_MAX_ROW_BYTES)
    return io.TextIOWrapper(io.BytesIO(content), encoding="utf-8", newline="")


def _split_line(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line.rstrip("\r\n")], delimiter=delimiter, skipinitialspace=True), [])


def _find_header(rows: Iterable[list[str]], options: TableOptions) -> _Header:
    best = _Header([])
    for line_count, cells in enumerate(rows, 1):
        names = [cell[:_MAX_NAME_LENGTH].strip() for cell in cells]
        while names and not names[-1]:
            names.pop()
        if names and not options.is_requested(names[0]):
            uncommented = names[0].lstrip("#%/\ufeff ")  # np.savetxt writes "# strong_0"
            names[0] = uncommented if options.is_requested(uncommented) else names[0]
        if (match_count := sum(map(options.is_requested, set(names)))) > best.match_count:
            best = _Header(names, line_count, match_count)
        if match_count > 1:  # a title may equal one column name, but not two
            break
    return best


def _rank_header(header: _Header) -> tuple[int, int, int]:
    """Return a sort key: the first line with several requested names, else the first with one."""
    return -min(header.match_count, 2), header.line_count, -header.match_count


def _build_header_error(first_cells: list[str], origin: ErrorContext) -> MissingColumnError:
    return MissingColumnError(
        f"{origin.file}: no line names the needed columns; the first contains "
        f"{format_values(first_cells)}.\nMap their names in {origin.format_key('columns')}. "
        "If a file of texts has no header, give one, as in "
        f"{origin.format_key('header')}='[text,label]'."
    )


def _parse_quoted(body: bytes, delimiter: str, header: _Header, file: str) -> pa.Table:
    """Parse `body` with RFC 4180 quoting."""
    body = _check_quotes(body, delimiter, header, file)
    table = _parse_cells(body, delimiter, len(header.names), quote_char='"')
    if (is_ragged := _find_ragged_rows(table, len(header.names))).any():
        reader = csv.reader(_open_text(body), delimiter=delimiter)
        cells = next(islice(filter(None, reader), int(is_ragged.argmax()), None))
        line_number = header.line_count + reader.line_num - "".join(cells).count("\n")
        raise InputError(
            f"{file}, line {line_number}: {len(cells)} cells under {len(header.names)} columns. "
            f"Check that the file is complete, and that any cell with a {delimiter!r} is quoted."
        )
    return table


def _parse_tab_separated(body: bytes, delimiter: str, header: _Header, file: str) -> pa.Table:
    """Parse a TSV file that has quotes. If each line is a complete row, no quote spans lines."""
    width = len(header.names)
    unquoted = _parse_cells(body, delimiter, width, quote_char=False)
    if _find_ragged_rows(unquoted, width).any():
        return _parse_quoted(body, delimiter, header, file)
    try:
        quoted = _parse_quoted(body, delimiter, header, file)
    except InputError:
        quoted = None
    if quoted is not None and len(quoted) == len(unquoted):
        return quoted
    if quoted is not None and width == 1:
        raise InputError(
            f"{file}: a quote spans several lines of the only column, which may be one text or "
            "several. Add an id column, or save the texts as CSV or JSON Lines."
        )
    columns = []
    for column in unquoted.columns:
        is_quoted = pc.match_substring_regex(column, r'^"([^"]|"")*"$')
        inner = pc.replace_substring(pc.utf8_slice_codeunits(column, 1, -1), '""', '"')
        columns.append(pc.if_else(is_quoted, inner, column))
    return pa.table(columns, unquoted.column_names)


def _check_quotes(body: bytes, delimiter: str, header: _Header, file: str) -> bytes:
    """Return `body` without spaces around quoted cells, after checking that each is closed.

    pyarrow accepts an unclosed quote, and would merge the rows after it into one cell.
    """
    if b'"' not in body:
        return body
    non_delimiter = rb"[^%s\r\n]" % re.escape(delimiter).encode()
    start, end = rb"(?<!%s)" % non_delimiter, rb"(?!%s)" % non_delimiter
    if re.fullmatch(rb'(?:[^"]++|%s%s%s)*+' % (start, _QUOTED_CELL, end), body):
        return body
    body = re.sub(rb"%s *+(%s) *+%s" % (start, _QUOTED_CELL, end), rb"\1", body)
    valid_prefix = rb'(?:[^"]++|%s%s%s|(?<=%s)")*+' % (start, _QUOTED_CELL, end, non_delimiter)
    match = re.match(valid_prefix, body)
    if match and match.end() < len(body):
        line_number = header.line_count + len(body[: match.end() + 1].splitlines())
        raise InputError(
            f"{file}, line {line_number}: a quote is not closed properly. Check that the file is "
            "complete, and double any quote inside a quoted cell."
        )
    return body


def _parse_cells(body: bytes, delimiter: str, width: int, quote_char: str | bool) -> pa.Table:
    """Return `width` columns, or as many as the longest row has. Short rows end in nulls."""
    long_row_widths = []

    def record_long_row(row: pyarrow.csv.InvalidRow) -> str:
        long_row_widths.append(row.actual_columns)
        return "skip"

    table = pyarrow.csv.read_csv(
        pa.BufferReader(body),
        pyarrow.csv.ReadOptions(
            column_names=[str(index) for index in range(width)],
            block_size=min(len(body) + 1, _MAX_ROW_BYTES),
            use_threads=False,
        ),
        pyarrow.csv.ParseOptions(
            delimiter=delimiter,
            quote_char=quote_char,
            newlines_in_values=True,
            pad_short_rows=True,
            invalid_row_handler=record_long_row,
        ),
        pyarrow.csv.ConvertOptions(default_column_type=pa.large_string(), check_utf8=False),
    )
    if long_row_widths:
        return _parse_cells(body, delimiter, max(long_row_widths), quote_char)
    return table


def _match_rows(
    columns: Sequence[pa.ChunkedArray], values: Iterable[str], row_count: int
) -> NDArray:
    """Return a mask of the rows whose trimmed cells equal `values`. A null equals ""."""
    mask = np.ones(row_count, dtype=bool)
    for column, value in zip(columns, values, strict=False):
        if not mask.any():
            break
        cells = pc.utf8_trim(column.filter(mask).fill_null(""), " \t\r\n\xa0\ufeff")
        mask[mask.copy()] = pc.equal(cells, value).to_numpy()
    return mask


def _find_empty_rows(columns: Sequence[pa.ChunkedArray], row_count: int) -> NDArray:
    return _match_rows(columns, [""] * len(columns), row_count)


def _find_ragged_rows(table: pa.Table, width: int) -> NDArray:
    """Return a mask of the non-empty rows with too few cells, or with text past `width` cells."""
    is_short = table.column(width - 1).is_null().to_numpy()
    is_long = ~_find_empty_rows(table.columns[width:], len(table))
    return is_long | (is_short & ~_find_empty_rows(table.columns, len(table)))


def _is_total_row(columns: Sequence[pa.ChunkedArray], index: int) -> bool:
    """Return whether row `index` has the title Total, and nothing else or a column's sum."""
    cells = [(column[index].as_py() or "").strip() for column in columns]
    titles = [bool(_TOTAL_TITLE.fullmatch(cell)) for cell in cells]
    others = [i for i, cell in enumerate(cells) if cell and not titles[i]]
    return any(titles) and (not others or any(_ends_in_sum(columns[i], index) for i in others))


def _ends_in_sum(column: pa.ChunkedArray, index: int) -> bool:
    """Return whether cell `index` is the sum of several numbers above it, up to rounding."""
    cells = column.slice(0, index + 1).to_pandas()
    has_points = cells.str.contains(".", regex=False).any()  # otherwise a comma is a decimal mark
    numbers = pd.to_numeric(cells.str.replace(",", "" if has_points else "."), errors="coerce")
    total, terms = numbers.iloc[-1], numbers.iloc[:-1].dropna()
    is_distinct = (terms != 0).sum() > 1 and total not in terms.to_numpy()
    return bool(is_distinct and np.isclose(terms.sum(), total, rtol=0.01))


def _drop_filler_rows(table: pa.Table, names: list[str], options: TableOptions) -> pa.Table:
    """Name the first columns of `table`, and drop empty rows, repeated headers and a total."""
    columns = table.columns[: len(names)]
    is_filler = _find_empty_rows(columns, len(table))
    if options.keep_empty_rows:
        is_trailing = np.logical_and.accumulate(is_filler[::-1])[::-1]
        is_filler = columns[-1].is_null().to_numpy()  # a line of spaces, which pandas skips too
        # An empty text is a value, but empty features are not.
        if not any(name.startswith("text") for name in options.origin.names):
            is_filler = is_filler | is_trailing
    if len(names) > 1 or options.header:
        is_header = _match_rows(columns, names, len(table))
        if options.keep_empty_rows or len(names) == 1:  # only a header that options.header repeats
            is_header[1 if options.header else 0 :] = False
        is_filler = is_filler | is_header
    if len(names) > 1 and not options.keep_empty_rows and not is_filler.all():
        last_index = int(np.flatnonzero(~is_filler)[-1])
        is_filler[last_index] = _is_total_row(columns, last_index)
    if is_filler.all():
        raise InputError(f"{options.origin.file} has a header and no rows.")
    table = pa.table(columns, names)
    return table.filter(~is_filler) if is_filler.any() else table
