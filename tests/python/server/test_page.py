"""The chat page, in Chromium."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from checkpoints import edit_json
from scripted import write_scripted
from serving import serve, until
from vision import data_url, file_of, noise

HOSTILE = (
    '<img src="/html" onerror="window.ran = 1"> <script>window.ran = 1</script>'
    " ![a](/markdown.png) [b](javascript:window.ran=1)"
)
SCRIPT = [
    "<think>Hm <b>.</think>",
    "Some **bold** text.\n\n```python\n",
    f"print('<b>', '{'long ' * 40}')\n```\n",
    HOSTILE,
]


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny_model):
    model = write_scripted(tmp_path_factory.mktemp("scripted"), SCRIPT)
    endless = shutil.copytree(tiny_model, model.parent / "endless")
    for name in ("config.json", "generation_config.json", "tokenizer_config.json"):
        edit_json(endless / name, eos_token_id=None, eos_token=None)
    with serve(model, endless, "--api-key", "secret", "--ring", 512) as running:
        running.endless = str(endless)
        yield running


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


def opened(browser, server, **device):
    page = browser.new_page(**device)
    page.set_default_timeout(30_000)
    expect.set_options(timeout=30_000)
    page.urls, page.errors = [], []
    page.on("request", lambda request: page.urls.append(request.url.removeprefix(server.url)))
    page.on("pageerror", lambda error: page.errors.append(error))
    page.goto(server.url)
    expect(page.get_by_label("API key")).to_be_focused()
    page.keyboard.type("secret\n")
    expect(page.locator("option")).to_have_count(2)
    return page


def test_a_reply_is_markdown_but_never_html_and_loads_nothing(browser, server):
    page = opened(browser, server)
    page.keyboard.type("<i>Hi</i>\n")
    reply = page.locator(".assistant")
    expect(reply).to_contain_text("<script>window.ran = 1</script>")
    expect(reply.locator("strong")).to_have_text("bold")
    expect(reply.locator("pre code")).to_contain_text("print('<b>'")
    expect(reply.locator(".facts")).to_have_text(
        re.compile(r"5 tokens.*0 of 10 prompt tokens cached")
    )
    expect(page.locator(".user .text")).to_have_text("<i>Hi</i>")
    expect(reply.locator(".reasoning")).to_be_hidden()
    reply.get_by_text("Reasoning").press("Enter")
    expect(reply.locator(".reasoning")).to_be_visible()
    expect(reply.locator(".reasoning")).to_have_text("Hm <b>.")
    assert page.locator("main :is(img, script, b, i, [href^=javascript])").count() == 0
    assert all(re.fullmatch("/|/page/.*|/v1/.*", url) for url in page.urls), page.urls
    assert (page.evaluate("window.ran"), page.errors) == (None, [])
    page.reload()
    expect(reply.locator("strong")).to_have_text("bold")


def test_stop_edit_and_regenerate_by_keyboard(browser, server):
    page = opened(browser, server)
    page.get_by_label("Model").select_option(server.endless)
    page.get_by_label("Message", exact=True).press_sequentially("one\n")
    until(lambda: server.metric("foveal_sequences", state="running") == 1)
    page.keyboard.press("Escape")
    expect(page.locator(".facts")).to_have_text("Stopped")
    until(lambda: server.metric("foveal_sequences") == 0)

    page.get_by_role("button", name="Settings").press("Enter")
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Most tokens").press_sequentially("7\n")
    page.get_by_role("button", name="Edit").press("Enter")
    page.get_by_label("Edited message").fill("two")
    wanted = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "two"}]
    for focus in (
        page.get_by_label("Edited message"),
        page.get_by_role("button", name="Regenerate"),
    ):
        with page.expect_request("**/completions") as sent:
            focus.press("Enter")
        assert sent.value.post_data_json["messages"] == wanted
        expect(page.locator(".facts")).to_contain_text("7 tokens, cut at the limit")
        expect(page.locator("#messages > li")).to_have_count(2)
    expect(page.get_by_label("Message", exact=True)).to_be_focused()
    assert not page.errors


def test_on_a_phone_nothing_is_wider_than_the_screen(browser, server):
    screen = {"width": 360, "height": 640}
    page = opened(browser, server, viewport=screen, is_mobile=True, has_touch=True)
    page.get_by_label("Message", exact=True).press_sequentially("x" * 80 + "\nmore")
    page.get_by_role("button", name="Send").tap()
    expect(page.locator("pre code")).to_contain_text("long")
    expect(page.locator(".user .text")).to_contain_text("more")
    assert page.evaluate("Math.max(document.body.scrollWidth, scroller.scrollWidth)") == 360


def test_its_own_origin_is_allowed_at_an_address_but_not_at_a_name(server):
    def status(origin, host):
        return server.call("/health", headers={"Origin": f"http://{origin}", "Host": host}).status

    assert status("192.0.2.1:8080", "192.0.2.1:8080") == 200
    assert status("192.0.2.2:8080", "192.0.2.1:8080") == 403
    assert status("rebound.example:8080", "rebound.example:8080") == 403


PASTE = """(input, bytes) => {
  const clipboardData = new DataTransfer();
  clipboardData.items.add(new File([new Uint8Array(bytes)], "a.png", { type: "image/png" }));
  input.dispatchEvent(new ClipboardEvent("paste", { clipboardData, cancelable: true }));
}"""


def test_images_are_pasted_chosen_removed_and_kept(browser, seeing):
    first, unwanted, second = (file_of(noise(40, 30, seed)) for seed in range(3))
    with serve(seeing("gemma3").folder, "-n", 4) as server:
        page = browser.new_page()
        page.goto(server.url)
        expect(page.locator("option")).to_have_count(1)
        for file in (first, unwanted):
            page.get_by_label("Message").evaluate(PASTE, list(file))
        with page.expect_file_chooser() as chooser:
            page.get_by_label("Add images").click()
        chooser.value.set_files({"name": "b.png", "mimeType": "image/png", "buffer": second})
        expect(page.get_by_alt_text("Remove image")).to_have_count(3)
        page.get_by_alt_text("Remove image").nth(1).click()
        page.get_by_label("Message").fill("Why?")
        with page.expect_request("**/v1/chat/completions") as sent:
            page.get_by_label("Message").press("Enter")
        *images, text = sent.value.post_data_json["messages"][0]["content"]
        assert [each["image_url"]["url"] for each in images] == [data_url(first), data_url(second)]
        assert text["text"] == "Why?"
        expect(page.locator(".facts")).to_contain_text("4 tokens")
        assert server.metric("foveal_encoded_images") == 2
        page.reload()
        expect(page.locator(".user img")).to_have_count(2)
        expect(page.get_by_alt_text("Remove image")).to_have_count(0)
