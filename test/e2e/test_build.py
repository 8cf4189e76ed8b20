"""A build follows the machine. The real configure and Makefile run on a toy tree."""

import os
import shutil
import subprocess

import pytest

from harness.daemon import ROOT

pytestmark = pytest.mark.slow

FILES = {
    "app/hello/main.c": "int main(void) { return 0; }",
    "module/toy/configure.sh": 'part toy "the toy" "libtoy-dev toy-data"\n'
    "probe_toy() { links toy.h; }",
    "module/toy/toy.c": "#include <stdio.h>\n#include <toy.h>\n"
    '__attribute__((constructor)) static void greet(void) { puts("toy"); }',
    "module/rare/configure.sh": 'part_on_request rare "the rarity" "luck"\nprobe_rare() { false; }',
}


class Tree:
    def __init__(self, folder):
        self.folder = folder
        self.header = folder / "system/toy.h"
        self.header.parent.mkdir()
        self.environment = {k: v for k, v in os.environ.items() if not k.startswith("PENSTOCK_")}
        for name in ("configure", "Makefile"):
            shutil.copy2(ROOT / name, folder)
        for name, text in FILES.items():
            self.write(name, text)

    def write(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(text + "\n")

    def run(self, *command, status=0):
        done = subprocess.run(
            command, cwd=self.folder, env=self.environment, text=True, capture_output=True
        )
        assert done.returncode == status, done
        return done.stdout + done.stderr

    def configure(self, *options):
        flags = f"CFLAGS=-isystem {self.header.parent}"
        return self.run("./configure", "--enable-debug", flags, *options)

    def has_toy(self):
        self.run("make")
        return self.run("build/bin/hello") == "toy\n"

    def times(self):
        build = self.folder / "build"
        return {path: path.stat().st_mtime_ns for path in [build, *build.rglob("*")]}


@pytest.fixture
def tree(tmp_path):
    return Tree(tmp_path)


def test_make_follows_a_library_that_comes_and_goes(tree):
    tree.configure()
    assert not tree.has_toy()
    tree.header.touch()
    assert tree.has_toy()
    tree.header.unlink()
    assert not tree.has_toy()
    assert "-O0" in (tree.folder / "build/config.mk").read_text()


def test_a_choice_outlasts_what_is_installed(tree):
    tree.configure("--without-toy")
    tree.header.touch()
    assert not tree.has_toy()
    tree.configure("--with-toy")
    tree.header.unlink()
    assert "needs libtoy-dev" in tree.run("make", status=2)


def test_a_compiler_cache_may_come_and_go_and_nothing_is_written(tree):
    tree.write("bin/ccache", '#!/bin/sh\necho cached; exec "$@"')
    (tree.folder / "bin/ccache").chmod(0o755)
    usual_path = tree.environment["PATH"]
    tree.environment["PATH"] = f"{tree.folder}/bin:{usual_path}"
    tree.configure()
    assert "cached" in tree.run("make")
    (tree.folder / "bin/ccache").unlink()
    before = tree.times()
    assert tree.run("make", "--silent") == ""
    assert tree.times() == before
    tree.write("app/hello/main.c", "int main(void) { return 7; }")
    tree.run("make")
    tree.run("build/bin/hello", status=7)


def test_a_new_release_of_a_library_rebuilds_everything(tree):
    def install(version):
        text = f"Name: uuid\nDescription: uuid\nVersion: {version}\nLibs: -luuid"
        tree.write("system/uuid.pc", text)

    install("1")
    tree.configure(f"PKG_CONFIG_PATH={tree.folder}/system")
    tree.run("make")
    install("2")
    assert "app/hello/main.c" in tree.run("make")


def test_the_scripts_learn_each_parts_packages_from_configure(tree):
    assert tree.run("./configure", "--list-packages").split() == ["libtoy-dev", "toy-data"]
    assert "librbd-dev" in tree.run(ROOT / "configure", "--list-packages").split()
