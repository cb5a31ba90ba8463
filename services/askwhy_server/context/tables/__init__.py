"""Parses tables from exact CSV text or from CSV, TSV and XLSX files."""

from askwhy_server.context.tables.parsed_table import TABLE_LIMITS, ParsedTable, read_table

__all__ = ["TABLE_LIMITS", "ParsedTable", "read_table"]
