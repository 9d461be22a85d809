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
        ("\n", "it is empty"),
        (TEXT[:-1], "ends too soon"),
        (f"```json\n{TEXT}\n```", "code fence at line 1, column 1"),
        (TEXT.replace("false,", "false, // for now"), "comment at line 3, column 20"),
        (TEXT.replace("]", "],"), "a comma follows the last item"),
        (TEXT.replace('ße"', 'ße",'), "a comma follows the last item"),
        (TEXT.replace("false,", "false"), "expecting ',' delimiter at line 4, column 3"),
        (str(OPTIONS), "single or curly quotes"),
        (TEXT.replace('"fp16"', "\u201cfp16\u201d"), "single or curly quotes at line 2"),
        (TEXT.replace(" ", "\xa0"), "no-break"),
        (TEXT.replace("false", "False"), "Python constant"),
        (TEXT.replace('"', ""), "a word has no quotes"),
        (r'{"plugins": ["C:\ops.dll"]}', "lone backslash"),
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
