"""Has transformers load a tokenizer, and writes down what it made of it. As a script, it needs nothing of plait."""

import gc
import json
import os
import sys
from pathlib import Path


def resolve(folder: str) -> None:
    """The `folder` holds question.json and the tokenizer's `files`, and gets backend.json and settings.json."""
    from transformers import CONFIG_MAPPING, AutoTokenizer, PreTrainedConfig

    # transformers picks the class by these three. It would refuse the whole config for keys that do not matter here.
    model_type, name, tokenizer_class = json.loads(Path(folder, "question.json").read_bytes())
    try:
        config = CONFIG_MAPPING[model_type]()
    except Exception:  # it is unknown, or has no defaults that stand alone
        config = PreTrainedConfig()
    config.name_or_path, config.tokenizer_class = name, tokenizer_class
    tokenizer = AutoTokenizer.from_pretrained(os.path.join(folder, "files"), config=config, trust_remote_code=False)
    Path(folder, "backend.json").write_bytes(tokenizer.backend_tokenizer.to_str().encode())
    names = ("bos_token_id", "eos_token_id", "special_tokens_map", "model_input_names", "chat_template")
    settings = {name: getattr(tokenizer, name) for name in names}
    settings["split_special_tokens"] = tokenizer.backend_tokenizer.encode_special_tokens  # which its JSON leaves out
    Path(folder, "settings.json").write_text(json.dumps(settings))


if __name__ == "__main__":
    gc.disable()
    sys.path[:] = sys.argv[2:]
    sys.modules["torch"] = None  # type: ignore[assignment]  # transformers then does without it, which saves seconds
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"  # or it would say that torch is missing
    try:
        resolve(sys.argv[1])
    except Exception:
        os._exit(1)  # quietly, since the parent tries again and explains
    os._exit(0)
