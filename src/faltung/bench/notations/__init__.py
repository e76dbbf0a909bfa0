"""The ways in which people and other tools write a convolution, a reader for each."""

from faltung.bench.notations import benchdnn, miopen, onednn, spreadsheet, verbose
from faltung.bench.notations.reading import Reading, WorkloadError

LOGS = (verbose, onednn, miopen)


def recognises(text: str) -> bool:
    return any(reader.recognises(text) for reader in (*LOGS, spreadsheet, benchdnn))


def read(text: str, reading: Reading) -> None:
    """Add the layers of a text, in whichever notation it is."""
    # One process may write several of these logs at once, and each reader takes its own lines.
    if logs := [log for log in LOGS if log.recognises(text)]:
        for log in logs:
            log.read(text, reading)
    elif spreadsheet.recognises(text) or reading.source.lower().endswith((".csv", ".tsv")):
        spreadsheet.read(text, reading)
    elif benchdnn.recognises(text):
        benchdnn.read(text, reading)
    elif text.strip():
        raise WorkloadError(
            f"{reading.source}: found no CSV header, benchdnn descriptor, MIOpenDriver command, "
            "or line of ONEDNN_VERBOSE or FALTUNG_VERBOSE"
        )
