"""Prints the folder that holds the configured source of the distribution's fio, once fetched."""

import shutil
from pathlib import Path

from guest.rig.cache import cached, output_of, private_apt


def download(folder: Path) -> None:
    targets = output_of(
        "apt-get", "indextargets", "--format", "$(REPO_URI) $(RELEASE) $(COMPONENT)",
        "Identifier: Packages", f"Origin: {output_of('dpkg-vendor', '--query', 'vendor').strip()}",
    )  # fmt: skip
    keyrings = ",".join(map(str, Path("/usr/share/keyrings").glob("*-archive-keyring.gpg")))
    sources = [f"deb-src [signed-by={keyrings}] {line}" for line in set(targets.splitlines())]
    apt = private_apt(folder / "apt", sources)
    output_of(*apt, "source", "--only-source", f"fio={VERSION}", cwd=folder)
    shutil.rmtree(folder / "apt")
    (tree,) = folder.glob("fio-*/")
    output_of("./configure", "--disable-native", cwd=tree.rename(folder / "fio"))


VERSION = output_of("dpkg-query", "--show", "--showformat=${source:Version}", "fio")

if __name__ == "__main__":
    print(cached(f"fio-{VERSION}", download) / "fio")
