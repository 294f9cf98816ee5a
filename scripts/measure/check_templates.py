"""The gateway's chat templates against Hugging Face transformers', token for token.

python -m scripts.measure.check_templates MODEL_FOLDER...     (needs transformers)
"""

import json
import sys
import urllib.request
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from scripts.lib.processes import backends, require, start

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "As in <Zürich> & 'Bern'"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Today's", "parameters": PARAMETERS}}]
CALL = {"id": "123456789", "type": "function", "function": {"name": "weather", "arguments": {"city": "Zürich"}}}
QUESTION = {"role": "user", "content": "Is it cold in Zürich?"}
CASES: dict[str, dict[str, Any]] = {
    "one turn": {"messages": [QUESTION]},
    "a system prompt and a history": {
        "messages": [{"role": "system", "content": "Be brief."}, QUESTION, {"role": "assistant", "content": " No."}]
        + [QUESTION]
    },
    "tools": {"messages": [QUESTION], "tools": TOOLS},
    "a call and its result": {
        "messages": [
            QUESTION,
            {"role": "assistant", "content": "", "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": CALL["id"], "content": "3 °C"},
        ],
        "tools": TOOLS,
    },
}


def check(folder: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    config = f"[models.m]\ntokenizer = '{folder}'\n"
    with (
        start("sim") as engine,
        start("serve -c config.toml", config + backends({"a": engine.url}, "model = 'm'")) as gateway,
    ):
        for name, body in CASES.items():
            expected = tokenizer.apply_chat_template(
                body["messages"], tools=body.get("tools"), add_generation_prompt=True, return_dict=False
            )
            with urllib.request.urlopen(f"{gateway.url}/tokenize", json.dumps(body).encode()) as reply:
                require(json.load(reply)["tokens"] == expected, f"{folder.name}, {name}: {len(expected)} tokens")


if __name__ == "__main__":
    for argument in sys.argv[1:] or sys.exit(__doc__):
        check(Path(argument).resolve())
