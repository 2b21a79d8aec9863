"""For `spectre doctor`: prints what spectre uses and the installed SGLang lacks."""

import json

import torch

from spectre_runtime.engine.sglang_api.missing import missing_names

if __name__ == "__main__":
    report = {"hooks": missing_names(), "torch": torch.__version__}
    print(json.dumps(report | {"cuda": torch.cuda.is_available()}))
