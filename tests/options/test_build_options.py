"""The typed options, alone and beside flags."""

import pytest

from engine_service.errors import ServiceError
from engine_service.options.build_options import validate_options
from engine_service.usecases.builds.plan import read_options

UPLOAD = "ab" * 32


def refusal_of(options, flags=""):
    with pytest.raises(ServiceError) as refused:
        read_options(validate_options(options), flags)
    assert refused.value.problem.code == "invalid-options"
    return refused.value.problem.message


@pytest.mark.parametrize(
    ("options", "flags", "missing"),
    [
        ({"calibration_cache": UPLOAD}, "--int8 --calib=net.cache", "int8"),
        ({"gpu_fallback": True}, "--useDLACore=0", "dla_core"),
        ({"layer_devices": {"stem": "DLA"}}, "--useDLACore=0", "dla_core"),
        ({"exclude_lean_runtime": True}, "--versionCompatible", "version_compatible"),
        (
            {"precision": ["int8"], "calibration_profile": 1},
            "--profile=0 --optShapes=x:1 --profile=1 --optShapes=x:2",
            "no such profile",
        ),
    ],
)
def test_a_flag_may_supply_what_an_option_needs(options, flags, missing):
    merged, _ = read_options(validate_options(options), flags)
    assert options.items() <= merged.non_defaults().items()
    assert missing in refusal_of(options)


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ({"optimization_level": 4.0}, {"optimization_level": 4}),
        ({"dla_core": "0"}, {"dla_core": 0}),
        ({"shapes": {"x": [1.0, "3"]}}, {"profiles": [{"x": {"min": [1, 3], "opt": [1, 3], "max": [1, 3]}}]}),
        ({"workspace_bytes": 2e9}, {"workspace_bytes": 2_000_000_000}),
        ({"workspace": 4096}, {"workspace_bytes": 4 << 30}),
        ({"workspace": "1T"}, {"workspace_bytes": 1 << 40}),
        ({"precision": ["FP16", " Int8"]}, {"precision": ["int8", "fp16"]}),
        ({"precision": "FP16 + int8"}, {"precision": ["int8", "fp16"]}),
    ],
)
def test_a_spelling_with_one_meaning_is_read(written, meant):
    assert validate_options(written).non_defaults() == meant


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"optimization_level": 4.5}, "optimization_level: Input should be a valid integer"),
        ({"dla_core": True}, "dla_core: Input should be a valid integer"),
        ({"max_tactics": float("inf")}, "max_tactics: Input should be a valid integer"),
        ({"max_tactics": "1.000"}, "max_tactics: '1.000' is not a whole number"),
        ({"workspace": "1,5G"}, "workspace: '1,5G' is not a size"),
        ({"workspace": 1 << 30}, "give bytes as workspace_bytes"),
    ],
)
def test_a_doubtful_number_is_refused_by_name(options, said):
    assert said in refusal_of(options)
