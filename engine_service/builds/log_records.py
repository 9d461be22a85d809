"""Turns a log into records that can be stored one at a time. Run as a module, it does so in a child process."""

import json
import sys
from collections.abc import Iterable, Iterator
from dataclasses import asdict, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

from engine_service.buildlog.decoding import decode
from engine_service.buildlog.report import Candidate, Run
from engine_service.errors import ServiceError
from engine_service.files import read_pieces
from engine_service.findings.explain import explain, explain_own_build

Record = dict[str, Any]
"""A `run`, without its rows; or a batch of the last run's `layers` or `candidates`."""

CANDIDATE_FIELDS = [field.name for field in fields(Candidate)]
_ROWS_PER_RECORD = 1000


def as_records(runs: Iterable[Run]) -> Iterator[Record]:
    for run in runs:
        yield {"run": asdict(replace(run, layers=[], candidates=[])), "layer_count": len(run.layers)}
        for start in range(0, len(run.layers), _ROWS_PER_RECORD):
            yield {"layers": [asdict(layer) for layer in run.layers[start : start + _ROWS_PER_RECORD]]}
        for start in range(0, len(run.candidates), _ROWS_PER_RECORD):
            batch = enumerate(run.candidates[start : start + _ROWS_PER_RECORD], start)
            yield {
                "candidates": [
                    {"position": position} | {name: getattr(candidate, name) for name in CANDIDATE_FIELDS}
                    for position, candidate in batch
                ]
            }


def _convert(log_path: str, records_path: str, text_path: str | None, succeeded: bool | None, max_bytes: int) -> None:
    content = partial(read_pieces, Path(log_path))
    if succeeded is None:
        runs = explain(content(), max_text_bytes=max_bytes).runs
    else:
        runs = [explain_own_build(content(), succeeded=succeeded)]
    with open(records_path, "w", encoding="utf-8") as records:
        records.writelines(json.dumps(record) + "\n" for record in as_records(runs))
    if text_path:
        with open(text_path, "w", encoding="utf-8", errors="replace", newline="") as text:
            text.writelines(decode(content(), max_text_bytes=max_bytes))


if __name__ == "__main__":
    answer = {}
    try:
        _convert(**json.loads(Path(sys.argv[1]).read_bytes()))
    except ServiceError as error:
        answer = {"error": asdict(error.problem)}
    Path(sys.argv[2]).write_text(json.dumps(answer), encoding="utf-8")
