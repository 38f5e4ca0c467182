"""Limits on the tables that are read. The limit on the upload itself is a setting."""

from kan_engine.spec.base import InputError

MAX_COLUMNS = 10_000
MAX_DECODED_BYTES = 8 * 2**30
"""The size of a compressed file's content, and of any table's cells."""
MAX_EXPANSION_RATIO = 2000
"""Decoded size over upload size. Deflate cannot exceed 1,032."""
MIN_DECODED_LIMIT = 256 * 2**20
"""The decoded size that any upload may have, whatever its expansion ratio."""
MAX_IN_MEMORY_BYTES = 2**30
"""The decoded size of a workbook or a set of arrays, which is held in memory whole."""
MAX_LINE_CHARACTERS = 16 * 2**20
MAX_JSON_VALUE_CHARACTERS = 128 * 2**20
"""The length of one value that is parsed whole. A list is parsed one record at a time."""
MAX_JSON_DEPTH = 1024
MAX_READER_MEMORY = 6 * 2**30

_MIN_BATCH_SIZE = 1000


def check_column_count(column_count: int) -> None:
    if column_count > MAX_COLUMNS:
        raise InputError(
            "too_many_columns",
            f"The table has {column_count:,} columns, and at most {MAX_COLUMNS:,} are read. If "
            "its samples are columns, transpose it.",
        )


def compute_decoded_limit(upload_bytes: int) -> int:
    """Return the number of bytes to which an upload of `upload_bytes` may decode."""
    return min(max(MAX_EXPANSION_RATIO * upload_bytes, MIN_DECODED_LIMIT), MAX_DECODED_BYTES)


def check_decoded_size(byte_count: int, limit: int) -> None:
    if byte_count > limit:
        raise InputError(
            "table_too_large",
            f"The file unpacks to more than {limit:,} bytes, the limit for its size and format. "
            "Send fewer rows or columns.",
        )


def compute_batch_size(column_count: int, cell_count: int) -> int:
    """Return the rows in a batch of about `cell_count` cells, or more to amortize wide tables."""
    return max(cell_count // max(column_count, 1), _MIN_BATCH_SIZE)
