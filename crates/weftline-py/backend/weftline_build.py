"""The build backend: maturin's, and then the command and the libraries that it loads.

They install as a package of the system's would, so the command finds them by its own path.
`pip wheel . -C profile=dev` chooses another Cargo profile than `release`, and `-C notices=FILE` adds that
file to the wheel's licences.
"""

import base64
import hashlib
import json
import subprocess
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import maturin
from maturin import build_sdist, get_requires_for_build_sdist, get_requires_for_build_wheel

__all__ = ["build_sdist", "build_wheel", "get_requires_for_build_sdist", "get_requires_for_build_wheel"]

# Each file that Cargo builds, its package, and its path among the wheel's data.
Files = dict[str, tuple[str, str]]
WINDOWS_FILES: Files = {"weftline.exe": ("weftline-cli", "scripts/weftline.exe")}
LINUX_FILES: Files = {
    "weftline": ("weftline-cli", "scripts/weftline"),
    "libweftline_fi.so": ("weftline-fi", "data/lib/libfabric/libweftline_fi.so"),
    "libweftline_ucp.so": ("weftline-ucp", "data/lib/weftline/libweftline_ucp.so"),
    "libweftline_roctx.so": ("weftline-roctx", "data/lib/weftline/libweftline_roctx.so"),
    "libweftline_nccl.so": ("weftline-nccl", "data/lib/libnccl-net-weftline.so"),
}


def build_files(files: Files, profile: str) -> dict[Path, str]:
    # Developers have built the workspace already, and a part of it would need other features.
    is_whole = profile == "dev" and files is LINUX_FILES
    packages = ["--workspace"] if is_whole else [f"--package={name}" for name, _ in files.values()]
    command = ["cargo", "build", "--locked", f"--profile={profile}", *packages]
    output = subprocess.check_output([*command, "--message-format=json-render-diagnostics"], text=True)
    built = [Path(file) for line in output.splitlines() for file in json.loads(line).get("filenames", [])]
    return {next(path for path in built if path.name == name): place for name, (_, place) in files.items()}


def add_files(wheel: Path, files: dict[Path, str], notices: list[Path]) -> None:
    with zipfile.ZipFile(wheel) as archive:
        entries = [(entry, archive.read(entry)) for entry in archive.infolist()]
    record, listing = next(pair for pair in entries if pair[0].filename.endswith(".dist-info/RECORD"))
    data = record.filename.replace(".dist-info/RECORD", ".data")
    entries.remove((record, listing))
    places = [(file, f"{data}/{place}", 0o100755) for file, place in files.items()]
    licenses = record.filename.replace("/RECORD", "/licenses")
    places += [(file, f"{licenses}/{file.name}", 0o100644) for file in notices]
    for file, path, mode in places:
        entry = zipfile.ZipInfo(path, record.date_time)
        entry.external_attr = mode << 16
        content = file.read_bytes()
        digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
        listing += f"{entry.filename},sha256={digest},{len(content)}\n".encode()
        entries.insert(0, (entry, content))
    with zipfile.ZipFile(wheel, "w") as archive:
        for entry, content in [*entries, (record, listing)]:
            # A debug build is ten times the size, and nobody downloads it.
            archive.writestr(entry, content, zipfile.ZIP_DEFLATED, 1 if len(content) > 16 << 20 else 9)


def build_wheel(
    wheel_directory: str,
    config_settings: Mapping[str, Any] | None = None,
    metadata_directory: str | None = None,
) -> str:
    settings = config_settings or {}
    profile = settings.get("profile", "release")
    notices = [Path(settings["notices"])] if "notices" in settings else []
    arguments = [*maturin.get_maturin_pep517_args(config_settings), "--profile", profile]
    name: str = maturin.build_wheel(wheel_directory, {"maturin.build-args": arguments}, metadata_directory)
    files = WINDOWS_FILES if "-win_" in name else LINUX_FILES
    add_files(Path(wheel_directory, name), build_files(files, profile), notices)
    return name
