"""OpenAI's Python and Node clients, unmodified, on every real engine and every simulated dialect; and Anthropic's."""

import json
import os
import subprocess
import urllib.request
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import anthropic
import openai
from openai.types import Completion, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk, ChatCompletionMessageParam

from scripts.lib.processes import backends, real_engines, require, start

DIALECTS = ["openai", "llama.cpp", "llama.cpp-old", "vllm", "sglang", "ollama", "ai-toolkit"]
HI: list[ChatCompletionMessageParam] = [{"role": "user", "content": "Hi"}]


def check_python(url: str, backend: str, model: str) -> None:
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="key", default_headers={"x-paceline-backend": backend})
    # The client builds its types without checking them, so each is validated here, strictly.
    for listed in client.models.list():
        Model.model_validate_json(listed.to_json(), strict=True)

    logprobs = "ai-toolkit" not in backend
    raw = client.completions.with_raw_response.create(
        model=model, prompt=["One", "Two"], n=2, max_tokens=3, logprobs=1 if logprobs else None
    )
    assert [choice.index for choice in Completion.model_validate_json(raw.text, strict=True).choices] == [0, 1, 2, 3]
    pieces = client.completions.create(model=model, prompt="1 2 3", max_tokens=3, temperature=0, stream=True)
    whole_text = client.completions.create(model=model, prompt="1 2 3", max_tokens=3, temperature=0).choices[0].text
    assert "".join(piece.choices[0].text for piece in pieces) == whole_text

    raw_chat = client.chat.completions.with_raw_response.create(
        model=model, messages=HI, temperature=0, max_completion_tokens=3, logprobs=logprobs
    )
    whole = ChatCompletion.model_validate_json(raw_chat.text, strict=True)
    with client.chat.completions.stream(
        model=model, messages=HI, temperature=0, max_completion_tokens=3, logprobs=logprobs
    ) as stream:
        for event in stream:
            if event.type == "chunk":
                ChatCompletionChunk.model_validate_json(event.chunk.to_json(), strict=True)
        # `get_final_completion` raises on any reply that was cut by its length.
        [gathered] = stream.current_completion_snapshot.choices
    assert (gathered.message.role, gathered.message.content) == ("assistant", whole.choices[0].message.content)

    try:
        client.completions.create(model=model, prompt=[-1])
        raise AssertionError("a negative id was accepted")
    except openai.BadRequestError as error:
        assert error.param == "prompt"


def check_tool_calls_and_broken_streams(url: str) -> None:
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="key", default_headers={"x-paceline-backend": "sim-openai"})
    with client.chat.completions.stream(model="sim", messages=[{"role": "user", "content": "!tool-call"}]) as stream:
        [call] = stream.get_final_completion().choices[0].message.tool_calls or []
    require(call.function.name == "look_up" and call.function.arguments, "Python: a tool call accumulates")
    try:
        list(client.completions.create(model="sim", prompt="!truncate", stream=True))
        raised = ""
    except openai.APIError as error:
        raised = error.message
    require("broke off" in raised, "Python: a stream that breaks off raises")


def check_anthropic(url: str) -> None:
    client = anthropic.Anthropic(base_url=url, api_key="key", default_headers={"x-paceline-backend": "llama"})
    messages: Any = HI
    counted = client.messages.count_tokens(model="smol", messages=messages).input_tokens
    with client.messages.stream(model="smol", messages=messages, max_tokens=4) as stream:
        usage = stream.get_final_message().usage
    used = usage.input_tokens + (usage.cache_read_input_tokens or 0)
    require(
        counted == used and usage.output_tokens == 4, f"Anthropic's client counts {counted} tokens, and uses {used}"
    )


def check_model_added_to_ollama(url: str, ollama: str) -> None:
    def tell(method: str, route: str, **body: str) -> None:
        urllib.request.urlopen(urllib.request.Request(ollama + route, json.dumps(body).encode(), method=method)).close()

    tell("POST", "/api/copy", source="smol", destination="added")
    try:
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="key")
        reply = client.chat.completions.create(model="added:latest", messages=HI, max_tokens=2)
        require(reply.choices[0].message.content, "a model added to Ollama is served with no restart")
    finally:
        tell("DELETE", "/api/delete", model="added")


def main() -> None:
    with ExitStack() as stack:
        sims = {f"sim-{name}": stack.enter_context(start(f"sim --ttft 0ms --dialect {name}")).url for name in DIALECTS}
        local = f"[backends.local]\nengine = 'local'\nmodel = 'smol'\nweights = '{os.environ['ENGINE_MODEL']}'"
        config = "api_keys = ['key']\n" + backends(real_engines() | sims) + local
        gateway = stack.enter_context(start("serve -c config.toml", config))
        for backend in [*real_engines(), "local", *sims]:
            model = "sim" if backend in sims else "smol"
            check_python(gateway.url, backend, model)
            script = Path(__file__).with_name("check_client.cjs")
            node = subprocess.run(["node", script, gateway.url, backend, model], check=False)
            require(node.returncode == 0, f"Python {openai.__version__} and Node clients on {backend}")
        check_tool_calls_and_broken_streams(gateway.url)
        if {"llama", "ollama"} <= real_engines().keys():
            check_anthropic(gateway.url)
            check_model_added_to_ollama(gateway.url, real_engines()["ollama"])
        else:
            print("without both llama and ollama, Anthropic's client and a new model are not checked")


if __name__ == "__main__":
    main()
