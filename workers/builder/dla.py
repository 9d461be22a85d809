"""Places a network on DLA."""

from __future__ import annotations

from typing import Any

from .config import set_attribute, set_flag
from .dialect import Dialect
from .failure import not_honoured, read_back
from .network import match_layers


def select_dla(dialect: Dialect, builder: Any, config: Any, options: dict[str, Any]) -> None:
    if options["dla_core"] >= builder.num_DLA_cores:  # the setters would do nothing
        raise not_honoured("dla_core", f"the builder sees {builder.num_DLA_cores} DLA cores")
    set_attribute(config, "default_device_type", dialect.member("DeviceType", "DLA"), "dla_core")
    set_attribute(config, "DLA_core", options["dla_core"], "dla_core")
    if options.get("dla_standalone"):
        capability = dialect.member("EngineCapability", "DLA_STANDALONE")
        set_attribute(config, "engine_capability", capability, "dla_standalone")
    if not options.get("gpu_fallback"):  # or reformats at the edges would run on the GPU all the same
        set_flag(dialect, config, "DIRECT_IO", "dla_core")


def place_layers(dialect: Dialect, network: Any, config: Any, devices: dict[str, str]) -> None:
    """Sets the layers' devices. Precision must be set first, since `can_run_on_DLA` depends on it."""
    for layer, device, is_exact in match_layers(network, "layer_devices", devices):
        if device == "DLA" and not config.can_run_on_DLA(layer):
            if is_exact:
                raise not_honoured("layer_devices", f"{layer.name} cannot run on DLA")
            continue
        device_type = dialect.member("DeviceType", device)
        config.set_device_type(layer, device_type)
        read_back(f"the device of {layer.name}", config.get_device_type(layer), device_type)
