"""Writing a benchmark's figures together with what they were measured on."""

import json
import os
import platform
import re
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RESULTS = Path(__file__).parent / "results"
# For benchmarks of quality. A CPU without instructions for bf16 multiplies it several times as slowly as fp32.
_HAS_BF16 = torch.cuda.is_available() or any(on for name, on in torch.cpu.get_capabilities().items() if "bf16" in name)
DTYPE = "bfloat16" if _HAS_BF16 else "float32"
_LIBRARIES = ("torch", "transformers", "trl", "peft", "accelerate")


def save(path: Path, **figures: Any) -> None:
    setting = {"hardware": _hardware(), "libraries": {name: version(name) for name in _LIBRARIES}}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"format_version": 1, **setting, **figures}, indent=1) + "\n")


def _hardware() -> str:
    if torch.cuda.is_available():
        return torch.cuda.get_device_name()
    cpuinfo = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return f"{name[1] if name else platform.machine()}, {os.cpu_count()} cores"
