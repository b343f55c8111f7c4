"""Runs clang-tidy on each source once, on all cores. Usage: tidy.py BUILD_FOLDER SOURCE...

A source may be compiled several times, and clang-tidy would follow each command. It cannot follow nvcc's, so
CUDA is checked as the emulator compiles it.
"""

import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path

# Older versions match every check against the system's headers too, which takes four times as long.
CLANG_TIDY = "clang-tidy-22"

# Flags that only decide what code is generated, some of which clang does not know.
IGNORED_FLAGS = ("--param", "-fsanitize", "-fno-sanitize", "-fno-semantic-interposition", "-Werror")

# Built only where the CUDA toolkit is. Any other source without a command is a mistake.
OPTIONAL_PARTS = ("cuda", "emulator", "nccl")


@dataclass
class Command:
    directory: str
    flags: list[str]


@cache
def own_headers(compiler: str) -> str:
    return subprocess.check_output([compiler, "-print-file-name=include"], text=True).strip()


def read_commands(build: Path) -> dict[Path, Command]:
    """The first host compiler's command for each source."""
    commands: dict[Path, Command] = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        compiler, *words = shlex.split(entry["command"])
        if "nvcc" not in Path(compiler).name:
            flags = [word for word in words[: words.index("-o")] if not word.startswith(IGNORED_FLAGS)]
            flags += ["-idirafter", own_headers(compiler)]  # for omp.h
            commands.setdefault(Path(entry["file"]).resolve(), Command(entry["directory"], flags))
    return commands


def find_command(source: Path, commands: dict[Path, Command]) -> Command | None:
    """A kernel file that only nvcc compiles borrows the command of an emulated one."""
    if source.resolve() in commands or source.suffix != ".cu":
        return commands.get(source.resolve())
    return next((command for path, command in commands.items() if path.suffix == ".cu"), None)


def tidy(source: Path, command: Command) -> bool:
    result = subprocess.run(
        [CLANG_TIDY, "--quiet", source.resolve(), "--", *command.flags, "-Wno-unknown-warning-option"],
        cwd=command.directory,
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )
    if result.returncode != 0:
        print(f"{source}:\n{result.stdout or result.stderr}", flush=True)
    return result.returncode == 0


def main() -> int:
    commands = read_commands(Path(sys.argv[1]))
    sources = sorted(map(Path, sys.argv[2:]), key=lambda source: -source.stat().st_size)
    passed = True
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        runs = []
        for source in sources:
            if command := find_command(source, commands):
                runs.append(pool.submit(tidy, source, command))
            elif any(word in str(source) for word in OPTIONAL_PARTS):
                print(f"{source}: skipped, as this machine does not build it")
            else:
                print(f"{source}: no CMake target builds it")
                passed = False
        failures = sum(not run.result() for run in runs)
    print(f"{len(runs)} sources checked, {failures} with warnings")
    return 0 if passed and failures == 0 else 1


if __name__ == "__main__":
    sys.exit(main())
