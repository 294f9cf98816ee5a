"""JSON schemas, tools and the translated APIs, through OpenAI's and Anthropic's own clients.

python -m scripts.measure.structure schemas WEIGHTS
python -m scripts.measure.structure tools WEIGHTS [TOOL_CHOICE]
scripts/engines.sh llama -- python -m scripts.measure.structure translation

The last needs a GGUF_FILE whose tool calls llama.cpp parses.
"""

import json
import sys
import time
from collections.abc import Callable, Iterator
from itertools import product
from pathlib import Path
from typing import Any

import anthropic
import jsonschema
import openai

from scripts.lib.processes import backends, real_engines, require, start

Schema = dict[str, Any]
# The text, and each call's name and arguments.
Turn = tuple[str, list[tuple[str, Any]]]


def record(**members: Schema) -> Schema:
    return {"type": "object", "properties": members, "required": list(members), "additionalProperties": False}


WORDS = {"type": "string", "maxLength": 60}
AGE = {"type": "integer", "minimum": 0, "maximum": 120}
SCHEMAS = {
    "a person": record(name=WORDS, age=AGE),
    "a review's verdict": record(mood={"enum": ["good", "bad"]}, sure={"type": "boolean"}),
    "a shopping list": record(items={"type": "array", "items": record(what=WORDS, count=AGE), "maxItems": 3}),
    "a booking": record(
        code={"type": "string", "pattern": "^[A-Z]{2}[0-9]{3}$"}, day={"type": "string", "format": "date"}
    ),
    "a pet": record(owner={"anyOf": [{"$ref": "#/$defs/who"}, {"type": "null"}]}) | {"$defs": {"who": record(age=AGE)}},
}
TOOL = {"name": "get_weather", "description": "Tells the weather in a city now."}
PARAMETERS = record(city={"type": "string", "maxLength": 30})
QUESTION = "What is the weather in Paris now? Use the tool."
RESULT = '{"celsius": 17, "sky": "rain"}'
GREEDY = {"temperature": 0}


def schemas(weights: Path) -> None:
    with start(f"local --weights {weights} --model m") as engine:
        client = openai.OpenAI(base_url=f"{engine.url}/v1", api_key="key")

        def ask(topic: str, more: dict[str, Any]) -> tuple[str, int, float]:
            """Returns the text, and the tokens and seconds after the first."""
            messages: Any = [{"role": "user", "content": f"Make up {topic}, as JSON."}]
            stream = client.chat.completions.create(model="m", messages=messages, temperature=1, stream=True, **more)
            arrivals = [(time.monotonic(), chunk.choices[0].delta.content or "") for chunk in stream]
            return "".join(text for _, text in arrivals), len(arrivals) - 1, arrivals[-1][0] - arrivals[0][0]

        valid, kept, free = 0, [], []
        for seed, (topic, schema) in product(range(20), SCHEMAS.items()):
            wanted = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema, "strict": True}}
            text, tokens, seconds = ask(topic, {"seed": seed, "max_tokens": 400, "response_format": wanted})
            valid += jsonschema.Draft202012Validator(schema).is_valid(json.loads(text))
            kept.append((tokens, seconds))
            free.append(ask(topic, {"seed": seed, "max_tokens": tokens + 1, "extra_body": {"ignore_eos": True}})[1:])

    with_schema, without = (sum(it[0] for it in runs) / sum(it[1] for it in runs) for runs in [kept, free])
    require(valid == len(kept), f"{valid} of {len(kept)} replies are valid")
    require(with_schema >= 0.9 * without, f"{with_schema:.0f} tokens/s under a schema, and {without:.0f} without")


def by_chat(url: str, streams: bool, choice: str) -> Iterator[Turn]:
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="key").chat.completions
    messages: list[Any] = [{"role": "user", "content": QUESTION}]
    tools = [{"type": "function", "function": TOOL | {"parameters": PARAMETERS, "strict": True}}]
    for tool_choice in [choice, "auto"]:
        asked: dict[str, Any] = {"model": "m", "messages": messages, "tools": tools, "tool_choice": tool_choice}
        asked |= {"max_tokens": 100, "extra_body": GREEDY}
        if streams:
            with client.stream(**asked) as stream:
                reply: Any = stream.get_final_completion().choices[0].message
        else:
            reply = client.create(**asked).choices[0].message
        calls = reply.tool_calls or []
        yield reply.content or "", [(call.function.name, json.loads(call.function.arguments)) for call in calls]
        messages += [reply.model_dump(), *({"role": "tool", "tool_call_id": it.id, "content": RESULT} for it in calls)]


def by_responses(url: str, streams: bool, choice: str) -> Iterator[Turn]:
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="key").responses
    items: list[Any] = [{"role": "user", "content": QUESTION}]
    tools = [TOOL | {"type": "function", "parameters": PARAMETERS, "strict": True}]
    for tool_choice in [choice, "auto"]:
        asked: dict[str, Any] = {"model": "m", "input": items, "tools": tools, "tool_choice": tool_choice}
        asked |= {"max_output_tokens": 100, "extra_body": GREEDY}
        reply = list(client.create(**asked, stream=True))[-1].response if streams else client.create(**asked)
        calls = [item for item in reply.output if item.type == "function_call"]
        yield reply.output_text, [(call.name, json.loads(call.arguments)) for call in calls]
        items += [item.model_dump(exclude_none=True) for item in reply.output]
        items += [{"type": "function_call_output", "call_id": call.call_id, "output": RESULT} for call in calls]


def by_messages(url: str, streams: bool, choice: str) -> Iterator[Turn]:
    client = anthropic.Anthropic(base_url=url, api_key="key").messages
    messages: list[Any] = [{"role": "user", "content": QUESTION}]
    for kind in [choice.replace("required", "any"), "auto"]:
        asked: dict[str, Any] = {"model": "m", "messages": messages, "tools": [TOOL | {"input_schema": PARAMETERS}]}
        asked |= {"tool_choice": {"type": kind}, "max_tokens": 100, "extra_body": GREEDY}
        if streams:
            with client.stream(**asked) as stream:
                blocks: Any = stream.get_final_message().content
        else:
            blocks = client.create(**asked).content
        calls = [block for block in blocks if block.type == "tool_use"]
        yield "".join(it.text for it in blocks if it.type == "text"), [(call.name, call.input) for call in calls]
        results = [{"type": "tool_result", "tool_use_id": call.id, "content": RESULT} for call in calls]
        messages += [{"role": "assistant", "content": blocks}, {"role": "user", "content": results or "Go on."}]


APIS: list[Callable[[str, bool, str], Iterator[Turn]]] = [by_chat, by_responses, by_messages]


def tools(weights: Path, choice: str) -> None:
    config = f"[backends.a]\nengine = 'local'\nmodel = 'm'\nweights = '{weights}'"
    with start("serve -c config.toml", config) as gateway:
        for api, streams in product(APIS, [False, True]):
            (_, calls), (text, _) = api(gateway.url, streams, choice)
            is_right = calls == [("get_weather", {"city": "Paris"})] and "17" in text
            require(is_right, f"{api.__name__}, streams={streams}: {calls}, then {text!r}")


def translation() -> None:
    config = backends({"llama": real_engines()["llama"]}, "model = 'm'")
    with (
        start("serve -c config.toml", config) as own,
        start("serve -c config.toml", f"{config}prompts = 'chat'") as ours,
    ):
        for api, streams, choice in product(APIS[1:], [False, True], ["auto", "required"]):
            theirs, translated = (list(api(gateway.url, streams, choice)) for gateway in [own, ours])
            require(theirs == translated, f"{api.__name__}, streams={streams}, {choice}: {theirs} and {translated}")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["schemas", path]:
            schemas(Path(path).resolve())
        case ["tools", path, *choices]:
            tools(Path(path).resolve(), choices[0] if choices else "auto")
        case ["translation"]:
            translation()
        case _:
            raise SystemExit(__doc__)
