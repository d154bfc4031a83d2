"""Agents that others wrote, on a model that was trained to call tools. Takes minutes."""

import os
import re
import subprocess

import agents
import codex_cli_bin
import openai
import pydantic_ai
import pytest
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from serving import serve

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
MOST_TURNS = 4
# No answer can be guessed, so one that is right has come through a call and its result.
TEMPERATURES = {"Paris": 23, "Oslo": 14, "Tokyo": 27, "Lima": 19}
STOCK = {"hammer": 412, "ladder": 37, "bucket": 158}
EXTENSIONS = {"Alice": 5821, "Bruno": 7304, "Chen": 9166}
QUESTIONS = {
    "What is the weather in Paris?": 23,
    "How cold is it in Oslo right now?": 14,
    "Tell me the current temperature in Tokyo.": 27,
    "I am flying to Lima today. What is the weather like there?": 19,
    "How many units of the product hammer are in stock?": 412,
    "Check the stock of the ladder.": 37,
    "Do we have any of the product bucket left, and how many?": 158,
    "What is Alice's phone extension?": 5821,
    "I need to phone Bruno. Which extension do I dial?": 7304,
    "Look up the extension of Chen.": 9166,
}


def look_up(table, key):
    return next((value for name, value in table.items() if name.lower() in key.lower()), "unknown")


def get_weather(city: str) -> dict:
    """Get the current weather in a city."""
    return {"celsius": look_up(TEMPERATURES, city), "sky": "clear"}


def get_stock(product: str) -> dict:
    """Get how many units of a product are in stock."""
    return {"units": look_up(STOCK, product)}


def get_extension(name: str) -> dict:
    """Get the phone extension of an employee."""
    return {"extension": look_up(EXTENSIONS, name)}


TOOLS = [get_weather, get_stock, get_extension]


@pytest.fixture(scope="module")
def server():
    flags = "--quantize", "q8_0", "--temperature", 0, "--max-tokens", 120
    with serve(MODEL, *flags) as running:
        yield running


def client_of(server):
    return openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none")


def ask_openai_agents(server, question):
    """Through /v1/responses, with strict tools."""
    agents.set_tracing_disabled(True)
    model = agents.OpenAIResponsesModel("foveal", client_of(server))
    agent = agents.Agent("helper", model=model, tools=list(map(agents.function_tool, TOOLS)))
    try:
        return agents.Runner.run_sync(agent, question, max_turns=MOST_TURNS).final_output
    except agents.AgentsException as error:
        return type(error).__name__


def ask_pydantic_ai(server, question):
    """Through /v1/chat/completions."""
    model = OpenAIChatModel("foveal", provider=OpenAIProvider(openai_client=client_of(server)))
    limits = pydantic_ai.UsageLimits(request_limit=MOST_TURNS)
    try:
        return pydantic_ai.Agent(model, tools=TOOLS).run_sync(question, usage_limits=limits).output
    except (pydantic_ai.UsageLimitExceeded, pydantic_ai.UnexpectedModelBehavior) as error:
        return type(error).__name__


@pytest.mark.parametrize("ask", [ask_openai_agents, ask_pydantic_ai])
def test_an_sdk_calls_a_tool_and_answers_from_its_result(server, ask):
    right = 0
    for question, wanted in QUESTIONS.items():
        answer = ask(server, question)
        right += bool(re.search(rf"\b{wanted}\b", answer)) and not re.search("[{<]", answer)
        print(f"{question} {answer!r}")
    print(f"{right} of {len(QUESTIONS)}")
    assert right >= 9


def test_codex_gets_no_refusal(server, tmp_path):
    home, project = tmp_path / "home", tmp_path / "project"
    home.mkdir(), project.mkdir()
    (project / "notes.txt").write_text("The password is walrus.\n")
    # Its own instructions would fill this model's context.
    (home / "instructions.md").write_text("You are a coding agent. Run commands by exec_command.")
    (home / "config.toml").write_text(f"""
        model = "foveal"
        model_provider = "foveal"
        model_instructions_file = "{home / "instructions.md"}"
        check_for_update_on_startup = false
        analytics.enabled = false
        feedback.enabled = false
        otel = {{ exporter = "none", trace_exporter = "none", metrics_exporter = "none" }}
        [features]  # these would reach for other hosts, or leave a process behind
        apps = false
        plugins = false
        remote_plugin = false
        daemon_auto_start = false
        daemon_updates = false
        [model_providers.foveal]
        name = "foveal"
        base_url = "{server.url}/v1"
        wire_api = "responses"
    """)
    environment = {"PATH": os.environ["PATH"], "HOME": str(home), "CODEX_HOME": str(home)}
    codex = codex_cli_bin.bundled_codex_path()
    before = len(server.log.read_text())
    for words in (["Run the command: cat notes.txt"], ["resume", "--last", "What did it say?"]):
        # Its exit status tells how well this small model did, which is not the question.
        subprocess.run(
            [codex, "exec", "--sandbox", "read-only", "--skip-git-repo-check", *words],
            cwd=project, env=environment, stdin=subprocess.DEVNULL, timeout=600, check=False,
        )  # fmt: skip
    print(log := server.log.read_text()[before:])
    statuses = re.findall(r"(?:GET|POST) \S+ (\w+) in ", log)
    assert len(statuses) > 2  # so at least one brought the result of a call
    assert set(statuses) == {"200"}
