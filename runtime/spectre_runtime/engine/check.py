"""For `spectre doctor`: prints whether the installed SGLang has every seam that spectre uses."""

import json

import torch

from spectre_runtime.engine.hooks import EVERY_HOOK, missing

if __name__ == "__main__":
    report = {"hooks": missing(EVERY_HOOK), "torch": torch.__version__}
    print(json.dumps(report | {"cuda": torch.cuda.is_available()}))
