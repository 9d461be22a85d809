import gzip
import json
from dataclasses import asdict
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine_service.buildlog import decoding, messages
from engine_service.buildlog.decoding import decode
from engine_service.buildlog.reader import read_report
from engine_service.errors import ServiceError
from tests.buildlog.samples import BUILD, PARSE_FAILURE, runs_of, trtexec

LOG = BUILD + trtexec(PARSE_FAILURE, "FAILED")


def without_positions(value):
    if isinstance(value, dict):
        return {key: without_positions(item) for key, item in value.items() if not key.endswith(("line", "column"))}
    return [without_positions(item) for item in value] if isinstance(value, list) else value


def facts(data):
    return without_positions(asdict(read_report([data])))


def each_line(template):
    return "".join(template.format(line=line, n=n) + "\n" for n, line in enumerate(LOG.splitlines())).encode()


VARIANTS = {
    "CRLF": LOG.replace("\n", "\r\n").encode(),
    "CR": LOG.replace("\n", "\r").encode(),
    "breaks became spaces": LOG.replace("\n", " ").encode(),
    "breaks removed": LOG.replace("\n", "").encode(),
    "PowerShell": LOG.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 with no mark": LOG.encode("utf-16-be"),
    "no-break spaces": LOG.replace(" ", "\xa0").encode(),
    "BOM": LOG.encode("utf-8-sig"),
    "stray bytes": b"\xff\x00\xc3 caf\xe9\n" + LOG.encode() + b"\x80",
    "colours": each_line("\x1b[1;32m{line}\x1b[0m"),
    "docker build": each_line("#9 {n}.25 {line}"),
    "docker compose": each_line("builder-1  | {line}"),
    "docker's own file": "".join(f'{{"log":{json.dumps(line)},"stream":"stdout"}}\n' for line in LOG.splitlines(True)),
    "CI": each_line("2025-03-14T09:00:00.{n:07}Z {line}"),
    "journald": each_line("Mar 14 09:00:01 orin trtexec[{n}]: {line}"),
    "Kubernetes": each_line("2025-03-14T09:00:00.1Z stdout F {line}"),
    "an unknown carrier": each_line("job\tstep {n:04} :: {line}"),
    "web page": f"Skip to content\nERROR in my build?\n```\n{LOG}```\nSign in to comment".encode(),
    "gzip": gzip.compress(LOG.encode()),
    "gzip in two members": gzip.compress(LOG[:999].encode()) + gzip.compress(LOG[999:].encode()),
    "gzip padded with zeros": gzip.compress(LOG.encode("utf-16")) + bytes(100),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_the_result_is_that_of_the_clean_log(name):
    data = VARIANTS[name]
    assert facts(data.encode() if isinstance(data, str) else data) == facts(LOG.encode())


@pytest.mark.parametrize("name", ["CRLF", "PowerShell", "colours", "breaks became spaces"])
@pytest.mark.parametrize("block_bytes", [61, 1000])
def test_block_boundaries_tear_nothing(name, block_bytes, monkeypatch):
    expected = read_report([VARIANTS[name]])
    monkeypatch.setattr(decoding, "BLOCK_BYTES", block_bytes)
    monkeypatch.setattr(messages, "MAX_MESSAGE_CHARS", 2000)
    assert read_report([VARIANTS[name]]) == expected


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.sampled_from(["CRLF", "PowerShell", "gzip"]), st.lists(st.integers(0, len(LOG))))
def test_any_split_into_chunks_gives_the_same_report(name, cuts):
    data = VARIANTS[name]
    chunks = [data[start:end] for start, end in pairwise([0, *sorted(cuts), None])]
    assert read_report(chunks) == read_report([data])


@pytest.mark.parametrize("name", ["PowerShell", "breaks became spaces"])
def test_positions_point_into_the_decoded_text(name):
    lines = "".join(decode([VARIANTS[name]])).split("\n")
    for candidate in read_report([VARIANTS[name]]).runs[0].candidates:
        assert candidate.tactic_id in lines[candidate.line - 1][(candidate.column or 1) - 1 :][:150]


def test_an_overlong_line_costs_only_itself():
    assert [run.outcome for run in runs_of("x" * 1_000_000 + "\n" + BUILD)] == ["succeeded"]


@pytest.mark.parametrize(
    ("text", "limit_bytes"), [(b"\n" * 40_000_000, 1 << 32), (BUILD.encode(), 1000)], ids=["ratio", "size"]
)
def test_gzip_that_expands_too_far_is_refused(text, limit_bytes):
    with pytest.raises(ServiceError) as refusal:
        list(decode([gzip.compress(text)], max_text_bytes=limit_bytes))
    assert (refusal.value.problem.code, refusal.value.status) == ("log-too-large", 413)


PACKED = gzip.compress(LOG.encode())


@pytest.mark.parametrize(
    "content",
    [PACKED[:-8], PACKED[:300], PACKED[:300] + b"?" + PACKED[301:], PACKED[:-8] + bytes(8), PACKED + PACKED[:300]],
    ids=["no trailer", "cut off", "a wrong byte", "a wrong checksum", "second member cut off"],
)
def test_a_damaged_gzip_file_is_not_taken_for_a_build_that_stopped(content):
    with pytest.raises(ServiceError, match="damaged") as refusal:
        read_report([content])
    assert refusal.value.problem.code == "log-damaged"
