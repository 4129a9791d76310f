"""Times the Python package beside bare gRPC stubs and Monty.

Usage: python packages/bench/speed.py [--cpu], with the wheel and packages/requirements-dev.txt installed.
Every sample is a new process, and the contenders take turns, so that other load falls on all alike.
--cpu counts the CPU time of the Python process, without the host, in place of the time that passes.
"""

import importlib.resources
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

ROUNDS = 15
CLOCK = {(): "perf_counter", ("--cpu",): "process_time"}[tuple(sys.argv[1:])]
HERE = Path(__file__).parent
CONTENDERS = ["stubs", "package", "stubs_async", "package_async", "monty"]

with tempfile.TemporaryDirectory() as stubs:
    protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{HERE.parents[1] / 'proto'}"]
    outputs = [f"--python_out={stubs}", f"--grpc_python_out={stubs}"]
    subprocess.run([*protoc, *outputs, "cellhost/v1/cell_service.proto"], check=True)
    # With this file, the stubs take the package's name in the process that measures them.
    Path(stubs, "cellhost/__init__.py").touch()
    binary = str(importlib.resources.files("cellhost") / "cellhost")
    samples: dict[str, list[list[float]]] = {name: [] for name in CONTENDERS}
    # An installed package has its bytecode, so the samples keep theirs even where the environment says not to.
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": f"{stubs}/bytecode"}
    for _ in range(ROUNDS):
        for name, kept in samples.items():
            command = [sys.executable, str(HERE / "sample.py"), name, stubs, binary, CLOCK]
            kept.append(json.loads(subprocess.check_output(command, env=environment)))

print(f"{'median, ms':18}{'first result':>14}{'warm cell':>14}{'200 calls':>14}")
for name, kept in samples.items():
    print(f"{name:18}" + "".join(f"{statistics.median(column):14.2f}" for column in zip(*kept, strict=True)))
