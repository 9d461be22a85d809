"""Fuzzes the log parser with atheris, which is not a dependency: install it in an environment of its own.

usage: fuzz_logs.py CORPUS_FOLDER [libFuzzer flags, such as -max_total_time=120]
"""

import dataclasses
import json
import sys

import atheris

with atheris.instrument_imports(include=["engine_service"]):
    from engine_service.errors import ServiceError
    from engine_service.findings.explain import explain, explain_own_build
    from engine_service.findings.render import render_report


def read(data: bytes) -> None:
    try:
        report = explain([data])
    except ServiceError:
        return
    # What a database or a JSON client would refuse: NaN, lone surrogates, NUL.
    encoded = json.dumps(dataclasses.asdict(report), allow_nan=False, ensure_ascii=False).encode()
    assert b"\\u0000" not in encoded.replace(b"\\\\", b"")
    assert "\x1b" not in render_report(report)
    explain_own_build([data], succeeded=False)


if __name__ == "__main__":
    atheris.Setup(sys.argv, read)
    atheris.Fuzz()
