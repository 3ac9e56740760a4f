"""The status page in Chromium, which must be on PATH. The backend is scripted, but for the last test."""

import shutil
from dataclasses import replace
from urllib.request import urlopen

import pytest
from playwright.sync_api import expect, sync_playwright

from crossfeed import Client, Tls
from crossfeed.cluster.router.frontend.deployments import Deployments, RoutedDeployment
from crossfeed.core.errors import ErrorCode, RequestError
from tests.sdk.controller import busy_status
from tests.support.certificates import write_certificates
from tests.support.oracle import Oracle
from tests.support.scripted import HANG, ScriptedBackend, backend, front, ids, serving  # noqa: F401
from tests.support.serving import Server, wait_for
from tests.support.tiny import random_prompt, text_of

MARKUP = "<img src=x onerror=alert(1)><b>नमस्ते</b> 你好 🙂"
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "install chromium"
    offline = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", *offline])


@pytest.fixture
def page(browser):
    """No script may fail, the policy may block nothing, and only one server may be called."""
    with browser.new_page(ignore_https_errors=True) as page:
        faults, origins = [], set()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Failed to load resource" in line.text or faults.append(line.text))
        page.on("request", lambda request: origins.add(request.url.split("/")[2]))
        yield page
    assert (faults, len(origins)) == ([], 1)


@pytest.fixture
def script(backend):  # noqa: F811
    return backend


@pytest.fixture
def url(front):  # noqa: F811
    return front.url


def ask(page, prompt):
    page.get_by_label("Prompt").fill(prompt)
    page.get_by_role("button", name="Send").click()


def test_it_shows_and_asks_each_of_several_models(page):
    first, second = ScriptedBackend(), ScriptedBackend()
    second.model = replace(second.model, names=(MARKUP,))
    second.status = busy_status
    second.say(" from the second")
    with serving(Deployments([RoutedDeployment(first, "a:1"), RoutedDeployment(second, "b:1")])) as (_, url):
        page.goto(url)
        expect(page.get_by_label("Model").locator("option")).to_have_text(["smol", MARKUP])
        expect(page.locator("#groups")).not_to_contain_text("node-a")
        page.get_by_label("Model").select_option(MARKUP)
        expect(page.locator("#groups")).to_contain_text("node-a")
        ask(page, "Who?")
        expect(page.locator("#answer")).to_have_text("from the second")


def test_it_shows_the_cluster_and_follows_it(page, url, script, monkeypatch):
    status = busy_status()
    status.warnings.append(MARKUP)
    status.groups[1].expert_load.add(tokens=[0, 0, 0, 8])
    monkeypatch.setattr(script, "status", lambda: status)
    page.goto(url)
    for part, text in (
        ("header", "Working towards 1 prefill and 3 decode groups"),
        ("#notices", MARKUP),
        ("#groups", "node-a"),
        ("#groups", "[loading]"),
        ("#groups", "revision 0123456789ab"),
        ("#groups tr.warning", "slower)node-acuda:041250 ms2 ms"),
        ("#links", "250 MB/s (slow)"),
        ("#autoscaling", "grow, to 3 decode: pages ran out"),
        ("#failures", "rank 1 died"),
    ):
        expect(page.locator(part)).to_contain_text(text)

    expect(page.locator("#groups")).not_to_contain_text("In host memory")
    status.groups[0].ranks[0].host_pages_cached = 12
    expect(page.locator("#groups").get_by_title("0 held, 12 cached, 0 free")).to_be_visible()

    page.locator("#heat").hover(position={"x": 2, "y": 2})
    expect(page.locator("#heat-caption")).to_have_text("Layer 0, expert 0: 1 tokens, 0.2× the mean")  # noqa: RUF001
    page.get_by_label("Group").select_option("prefill-1")
    expect(page.locator("#heat")).to_have_attribute("width", "4")
    pixels = page.locator("#heat").evaluate(
        "heat => [...heat.getContext('2d').getImageData(0, 0, 4, 1).data]"
    )
    assert pixels[:4] == pixels[4:8] != pixels[12:]

    status.controller.connected = False
    expect(page.locator("#notices")).to_contain_text("does not hear from the controller")
    page.context.set_offline(True)
    expect(page.get_by_role("status")).to_have_text("unreachable")
    page.context.set_offline(False)
    expect(page.get_by_role("status")).to_have_text("ready")


def test_a_prompt_is_answered_as_text_and_moves_the_figures(page, url, script):
    script.say(MARKUP)
    page.goto(url)
    expect(page.locator("#tiles")).to_contain_text("Mean time to first token–")  # noqa: RUF001
    ask(page, "Hi")
    expect(page.locator("#outcome")).to_contain_text(f"{len(ids(MARKUP)) + 1} tokens, ended by stop")
    assert (page.locator("#answer").text_content(), page.locator("#answer *").count()) == (MARKUP, 0)
    expect(page.locator("#tiles strong").nth(2)).to_contain_text("s")

    script.say("")
    ask(page, "Hi")
    expect(page.locator("#outcome")).to_contain_text("1 token, ended by stop, after")

    script.script = [ids(" one"), HANG]
    page.get_by_label("As a chat").uncheck()
    ask(page, "Count:")
    expect(page.locator("#answer")).to_have_text(" one")
    assert list(script.opened[-1].prompt) == ids("Count:")
    page.get_by_role("button", name="Stop").click()
    wait_for(lambda: script.active == 0)

    script.script = [ids(" one"), RequestError("a worker died", ErrorCode.INTERNAL)]
    ask(page, "Count:")
    expect(page.locator("#outcome")).to_have_text("a worker died")


def test_it_asks_for_a_key_and_keeps_it_for_the_tab(page, tmp_path):
    key = "a-key-that-is-long-enough"
    (keys := tmp_path / "keys").write_text(key)
    with serving(ScriptedBackend(), api_key_file=keys) as (_, url):
        with urlopen(url) as response:
            assert response.headers["Content-Security-Policy"].startswith("default-src 'none'")
        page.goto(url)
        page.get_by_label("Key").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("key")
        expect(page.locator("main")).to_be_hidden()
        page.get_by_label("Key").fill(key)
        page.keyboard.press("Enter")
        ask(page, "Hi")
        expect(page.locator("#answer")).to_have_text(" one two three")
        page.reload()
        expect(page.locator("#groups")).to_contain_text("decode-0")
        assert key not in page.url + page.content()


def expert_load(oracle, prompt):
    """[layers, experts]: how many of the prompt's tokens choose each."""
    layers, config = [], oracle.model.config

    def count(router, inputs):
        (weight,) = router.parameters()
        chosen = (inputs[0] @ weight.T).topk(config.num_experts_per_tok).indices
        layers.append(chosen.flatten().bincount(minlength=config.num_local_experts).tolist())

    for layer in oracle.model.model.layers:
        layer.block_sparse_moe.router.register_forward_pre_hook(count)
    oracle.logits(prompt)
    return layers


def test_a_live_cluster_shows_where_its_tokens_went(page, tiny, tmp_path):
    pems, prompt = write_certificates(tmp_path), random_prompt(20)
    *_, last_layer = layers = expert_load(Oracle(tiny("granite")), prompt)
    (keys := tmp_path / "keys").write_text("the-key")
    flags = ["--device=cpu", "--prefill=1x1", "--decode=1x2", f"--api-key-file={keys}"]
    flags += [f"--tls-cert={pems.server_cert}", f"--tls-key={pems.server_key}"]
    with Server(tiny("granite"), *flags, cache__max_tokens=2048, router__remote_prefill="always") as server:
        server.wait_until_ready()
        page.goto(server.url)
        page.get_by_label("Key").fill("the-key")
        page.keyboard.press("Enter")
        page.get_by_label("As a chat").uncheck()
        page.get_by_label("Up to").fill("8")
        ask(page, text_of(prompt))
        expect(page.locator("#outcome")).to_contain_text("ended by")
        expect(page.locator("#links")).to_contain_text("prefill-0decode-0")
        expect(page.locator("#groups tr:has(td)")).to_have_count(3)

        with Client(server.address, tls=Tls(ca=pems.ca), api_key="the-key") as client:

            def prefills_load():
                (group,) = (group for group in client.status().groups if group.role == "prefill")
                return [layer.tokens for layer in group.expert_load]

            wait_for(lambda: prefills_load() == layers, what="the load that transformers' routers give")

        page.get_by_label("Group").select_option("prefill-0")
        heat = page.locator("#heat")
        box, busiest = heat.bounding_box(), last_layer.index(max(last_layer))
        heat.hover(position={"x": box["width"] * (busiest + 0.5) / len(last_layer), "y": box["height"] - 2})
        expect(page.locator("#heat-caption")).to_contain_text(
            f"Layer {len(layers) - 1}, expert {busiest}: {max(last_layer)} tokens"
        )
