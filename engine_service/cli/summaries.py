"""A build, in words."""

from engine_service.cli.output import describe_problem, print_json, print_table, say
from engine_service.options.sizes import format_size
from engine_service.wire.builds import Build


def print_build(build: Build, *, as_json: bool) -> None:
    if as_json:
        print_json(build)
        return
    origin = " (from the cache)" if build.cached else " (imported)" if build.imported else ""
    say(f"Build {build.id} {build.state}{origin}: {build.name}")
    facts = {
        "Built for": build.built_for,
        "Precision": build.options and build.options.precision_label,
        "Status": not build.has_ended and build.progress,
        "Labels": ", ".join(f"{key}={value}" for key, value in build.labels.items()),
        "Time saved" if build.cached else "Build time": build.build_time_s and f"{build.build_time_s:.1f} s",
        "Engine": build.engine and f"{format_size(build.engine.size_bytes)}, SHA-256 {build.engine.sha256}",
        "Layers": build.layer_count,
        "Accuracy": build.accuracy and build.accuracy.summary,
        "Measured": build.measurement and build.measurement.summary,
        "Reproduce": build.trtexec,
    }
    for name, value in facts.items():
        if value:
            say(f"  {name + ':':<12}{value}")
    for repair in build.repairs:
        say(f"Repair [{repair.code}]: {repair.message}")
    for finding in build.findings:
        say(describe_problem(finding.severity.capitalize(), finding))
    if build.error:
        say(describe_problem("Error", build.error))


def print_build_table(builds: list[Build]) -> None:
    print_table(["ID", "STATE", "NAME", "PRECISION", "BUILT FOR", "TIME", "SIZE", "CREATED"], map(_row, builds))


def _row(build: Build) -> list[object]:
    return [
        build.id,
        build.state,
        build.name,
        build.options and build.options.precision_label,
        build.built_for,
        "cached" if build.cached else build.build_time_s and f"{build.build_time_s:.1f} s",
        build.engine and format_size(build.engine.size_bytes),
        f"{build.created_at.astimezone():%Y-%m-%d %H:%M}",
    ]
