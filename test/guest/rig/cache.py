"""Downloads that outlive a checkout. An entry is either complete or absent, whoever else runs."""

import fcntl
import os
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path

_USER_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
CACHE = Path(os.environ.get("PENSTOCK_CACHE") or _USER_CACHE / "penstock").resolve()

# An ordinary user's PATH lacks depmod, mkfs and the like.
PATH = os.environ["PATH"] + ":/usr/sbin:/sbin"


def cached(name: str, fill: Callable[[Path], None]) -> Path:
    """Returns the folder of that name, calling fill() on an empty one if there is none yet."""
    entry = CACHE / name
    if entry.exists():
        return entry
    entry.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{entry}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not entry.exists():
            partial = Path(f"{entry}.partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            fill(partial)
            partial.rename(entry)
    return entry


def output_of(*command: str | Path, cwd: Path | None = None) -> str:
    """Runs a command on the host. If it fails, the error holds what it said."""
    environment = {**os.environ, "PATH": PATH, "LC_ALL": "C"}
    done = subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, check=False
    )
    if done.returncode:
        raise RuntimeError(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def unpack_packages(folder: Path, root: Path) -> None:
    """Unpacks and removes every .deb in the folder. Nothing is installed."""
    for package in sorted(folder.glob("*.deb")):
        output_of("dpkg-deb", "--extract", package, root)
        package.unlink()


def private_apt(state: Path, sources: list[str]) -> list[str]:
    """An apt-get command that knows only these sources, and keeps everything in that folder."""
    for name in ("lists/partial", "archives/partial", "empty"):
        (state / name).mkdir(parents=True)
    (state / "status").touch()
    (state / "sources.list").write_text("".join(f"{line}\n" for line in sources))
    apt = ["apt-get", "--quiet", "--yes"]
    for setting, name in {
        "Etc::SourceList": "sources.list",
        "Etc::SourceParts": "empty",
        "State::Lists": "lists",
        "State::Status": "status",
        "Cache": ".",
        "Cache::Archives": "archives",
    }.items():
        apt += ["--option", f"Dir::{setting}={state / name}"]
    output_of(*apt, "update", "--error-on=any")
    return apt
