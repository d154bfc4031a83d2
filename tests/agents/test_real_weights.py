"""Models that are too large for CI. They take 10 GB of downloads, and 16 GB of memory."""

import json

import openai
import pytest
import torch
import transformers

import foveal
from checkpoints import logits_of, mean_divergence, real_text
from foveal._hub import find_model
from serving import serve

SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Get the weather in a city.", "parameters": CITY}


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-1.7B-Instruct", SMOLLM3])
def test_agrees_with_transformers(name):
    llm = foveal.LLM(name)
    tokens = real_text(llm, 400)
    got = llm.logits(tokens)
    del llm
    model = transformers.AutoModelForCausalLM.from_pretrained(find_model(name), dtype=torch.float32)
    print(divergence := mean_divergence(logits_of(model, tokens), got))
    assert divergence < 1e-3


def test_smollm3_reasons_and_answers_from_a_tools_result():
    with serve(SMOLLM3, "--quantize", "q8_0", "--temperature", 0, "--max-tokens", 600) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
        messages = [{"role": "user", "content": "How warm is it in Oslo right now?"}]

        def reply():
            tools = [{"type": "function", "function": WEATHER}]
            done = client.chat.completions.create(model="foveal", messages=messages, tools=tools)
            print(message := done.choices[0].message)
            messages.append(message.model_dump(exclude_none=True))
            return message

        first = reply()
        (call,) = first.tool_calls
        assert "Oslo" in json.loads(call.function.arguments)["city"]
        messages.append({"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 14}'})
        second = reply()
    assert first.reasoning_content
    assert "14" in second.content
    assert "think>" not in second.content
