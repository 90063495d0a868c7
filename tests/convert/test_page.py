"""The ONNX folder in Chromium, with transformers.js from npm."""

import functools
import http.server
import threading
from pathlib import Path

import pytest

from ruqlm_hf import export_model
from ruqlm_hf.convert.tokenizer import read_tokenizer

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("trace")]

NPM_CACHE = Path(__file__).parents[2] / ".tools/npm"
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
PROMPT = "كان هناك أرنب"


@pytest.fixture(scope="module")
def browser(program):
    from playwright.sync_api import sync_playwright

    path = program("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=[*QUIET, "--disable-sync", "--no-first-run"])


@pytest.fixture
def visit(browser, program, storyteller, wide_tokenizer, tmp_path, monkeypatch):
    """Exports a model to a sub-folder of a site, and opens its page at a phone's width."""
    program("npm")
    if NPM_CACHE.is_dir():
        monkeypatch.setenv("npm_config_cache", str(NPM_CACHE))
        monkeypatch.setenv("npm_config_offline", "true")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    site = http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=site.serve_forever, daemon=True).start()
    home, requests = f"http://127.0.0.1:{site.server_port}/my%20model/", []
    page = browser.new_page(viewport={"width": 360, "height": 740})
    page.set_default_timeout(300_000)
    page.on("request", lambda request: requests.append(request.url))

    def open_page(arch="ruqlm", model=None, **options):
        options = {"with_runtime": True, "tokenizer": wide_tokenizer} | options
        export_model(model or storyteller(arch), "onnx", tmp_path / "my model", **options)
        page.goto(home)
        page.locator("#status:not(:has-text('Loading'))").wait_for()
        return page

    open_page.requests = requests
    yield open_page
    page.close()
    site.shutdown()
    site.server_close()
    assert [url for url in requests if not url.startswith((home, tmp_path.as_uri()))] == []


def write(page, prompt, tokens):
    assert "Ready" in page.inner_text("#status") or "tokens" in page.inner_text("#status"), page.inner_text("#status")
    page.fill("#prompt", prompt)
    page.fill("#length", str(tokens))
    page.fill("#temperature", "0")
    page.click("#write")
    page.locator("#status:not(:has-text('Writing'))").wait_for()
    return page.text_content("#story")


def greedy(model, tokenizer, prompt, tokens):
    inputs = tokenizer(prompt, split_special_tokens=True, return_tensors="pt")
    written = model.generate(**inputs, do_sample=False, max_new_tokens=tokens)[0, inputs.input_ids.shape[1] :]
    return prompt + tokenizer.decode(written, skip_special_tokens=True)


def test_the_greedy_text_is_pythons_within_and_past_the_context(visit, storyteller, wide_tokenizer, texts, arch):
    page = visit(arch)
    for prompt, tokens in [(PROMPT, 90), ("", 20), (" ".join(texts[:4]), 8), *((text.strip(), 8) for text in texts)]:
        assert write(page, prompt, tokens) == greedy(storyteller(arch), wide_tokenizer, prompt, tokens)


def test_a_third_partys_tokenizer_works_too(visit, third_party, tiny_model, tmp_path):
    third_party().save(str(tmp_path / "tokenizer.json"))
    model, tokenizer = tiny_model("ruqlm", vocab_size=320), read_tokenizer(tmp_path)
    page = visit(model=model, tokenizer=tokenizer)
    assert write(page, PROMPT, 12) == greedy(model, tokenizer, PROMPT, 12)


def test_arabic_runs_right_to_left_at_a_phones_width(visit):
    page = visit()
    direction = "['prompt', 'story'].map((id) => getComputedStyle(document.getElementById(id)).direction)"
    write(page, PROMPT, 30)
    assert page.evaluate(direction) == ["rtl", "rtl"]
    write(page, "Once" + "upon" * 40, 5)
    assert page.evaluate(direction) == ["ltr", "ltr"]
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_prompts_and_output_stay_text(visit, storyteller, wide_tokenizer):
    page, prompt = visit(), "<b>كان</b> &amp; <img src=x></s><|user|>"
    assert write(page, prompt, 10) == greedy(storyteller("ruqlm"), wide_tokenizer, prompt, 10)
    assert page.locator("#story span *").count() == 0


def test_the_story_is_drawn_as_it_grows_and_can_be_stopped(visit, storyteller, monkeypatch):
    monkeypatch.setattr(storyteller("ruqlm").generation_config, "suppress_tokens", [2])
    page = visit()
    page.fill("#length", "4096")
    page.click("#write")
    page.locator("#rest:not(:empty)").wait_for()
    assert page.inner_text("#write") == "Stop"
    page.click("#write")
    page.locator("#status:has-text('tokens')").wait_for()
    assert 0 < int(page.inner_text("#status").split()[0]) < 4096


def test_an_int8_folder_runs_the_quantised_graph(visit, arch):
    assert len(write(visit(arch, int8=True), PROMPT, 30).split()) > 10
    assert {url.rpartition("/")[2] for url in visit.requests if url.endswith(".onnx")} == {"model_quantized.onnx"}


def test_the_stock_pipeline_and_chat_template_agree_with_python(visit, storyteller, wide_tokenizer):
    chat = [{"role": "user", "content": "أ"}, {"role": "assistant", "content": "ب"}, {"role": "user", "content": "ج"}]
    script = """async ([prompt, chat]) => {
        const { pipeline } = await import("./runtime/transformers.min.js");
        const generator = await pipeline("text-generation", location.pathname);
        const [{ generated_text }] = await generator(prompt, { do_sample: false, max_new_tokens: 20 });
        const options = { add_generation_prompt: true, return_tensor: false, return_dict: false };
        return [generated_text, generator.tokenizer.apply_chat_template(chat, options)];
    }"""
    text, ids = visit().evaluate(script, [PROMPT, chat])
    assert text == greedy(storyteller("ruqlm"), wide_tokenizer, PROMPT, 20)
    assert ids == wide_tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]


def test_the_page_says_what_it_lacks(visit, tmp_path):
    page = visit(with_runtime=False)
    assert "--with-runtime" in page.inner_text("#status") and page.is_disabled("#write")
    page.goto((tmp_path / "my model/index.html").as_uri())
    page.locator("#status:has-text('python -m http.server')").wait_for()


def test_the_browser_encodes_as_python_does(visit, wide_tokenizer, texts):
    script = """async (texts) => {
        const { AutoTokenizer } = await import("./runtime/transformers.min.js");
        const tokenizer = await AutoTokenizer.from_pretrained(location.pathname);
        return texts.map((text) => tokenizer.encode(text));
    }"""
    assert visit().evaluate(script, texts) == wide_tokenizer(texts).input_ids
