"""JSON as people save, paste and mistype it."""

import json

import pytest

from engine_service.errors import ServiceError
from engine_service.json_text import read_json_object, read_options_file

OPTIONS = {"precision": "fp16", "repair": False, "cut_outputs": ["größe"]}
TEXT = json.dumps(OPTIONS, indent=2, ensure_ascii=False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_file_as_windows_saves_it(tmp_path, encoding):
    path = tmp_path / "options.json"
    path.write_bytes(TEXT.replace("\n", "\r\n").encode(encoding))
    assert read_options_file(path) == OPTIONS


def test_a_form_field_may_keep_its_files_byte_order_mark():
    assert read_json_object(f"\ufeff{TEXT}", "The field") == OPTIONS


def test_a_repeat_that_agrees_is_harmless():
    assert read_json_object(TEXT.replace("{", '{"precision": "fp16",'), "The body") == OPTIONS


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (TEXT[:-1], "not valid JSON"),
        (f"```json\n{TEXT}\n```", "line 1, column 1, before '```json"),
        (TEXT.replace("false,", "false, // for now"), "line 3, column 20, before '// for now"),
        (TEXT.replace("false,", "false"), "Expecting ',' delimiter at line 4, column 3"),
        (TEXT.replace('"fp16"', "\u201cfp16\u201d"), "line 2, column 16, before '\u201cfp16"),
        (TEXT.replace(" ", "\xa0"), r"before '\xa0"),
        (TEXT.replace("{", '{"precision": "int8",'), "gives 'precision' two different values"),
        (TEXT.encode("cp1252"), "not UTF-8"),
        (f"[{TEXT}]", "not a JSON object"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 50 else "",
)
def test_a_refusal_names_the_slip(tmp_path, content, said):
    path = tmp_path / "options.json"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    with pytest.raises(ServiceError) as refused:
        read_options_file(path)
    problem = refused.value.problem
    assert problem.code == "invalid-options"
    assert problem.message.startswith(str(path)) and said in problem.message
