"""For planning: prints a text_config with the defaults of transformers' class filled in."""

import json
import sys


def with_defaults(config: dict) -> dict:
    """The outer class may choose the inner one's type and defaults."""
    from transformers import CONFIG_MAPPING

    for candidate in (config, config["text_config"]):
        if (model_type := candidate.get("model_type")) in CONFIG_MAPPING:
            filled = CONFIG_MAPPING[model_type].from_dict(json.loads(json.dumps(candidate)))
            if (text_config := filled.get_text_config()) is not filled or candidate is not config:
                return text_config.to_dict()
    return config["text_config"]


if __name__ == "__main__":
    sys.modules["torch"] = None  # type: ignore[assignment]  # a config needs none, and it is slow
    print(json.dumps(with_defaults(json.load(sys.stdin)), default=str))
