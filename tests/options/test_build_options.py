"""The typed options, alone and beside flags."""

import pytest

from engine_service.builds.plan import read_options
from engine_service.errors import ServiceError
from engine_service.options.build_options import validate_options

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
