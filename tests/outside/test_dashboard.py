"""The dashboard, in a real Chromium. It leaves its screenshots in target/screenshots."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from cluster import SOURCE, Cluster, program, until
from playwright.sync_api import expect, sync_playwright
from pretend_nodes import PretendNodes

POLICY = """
[[bank]]
name = "vision"
gpu_quota = 48
[[association]]
user = "alice"
bank = "vision"
max_gpus = 24
"""
SLEEP = "-- sleep 600"
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium", "chromium-browser", "google-chrome"))


@pytest.fixture
def visit(browser):
    """Opens a link in a new browser profile. A script error, or a request to another origin, fails the test."""
    faults, contexts = [], []

    def visit(link, scheme="light"):
        contexts.append(browser.new_context(viewport={"width": 1280, "height": 800}, color_scheme=scheme))
        page, origin = contexts[-1].new_page(), link.split("#")[0]
        page.set_default_timeout(60_000)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: line.text.startswith("Failed to load") or faults.append(line.text))
        page.on("request", lambda request: request.url.startswith(origin) or faults.append(request.url))
        page.goto(link)
        return page

    yield visit
    for context in contexts:
        context.close()
    assert faults == []


@pytest.fixture
def cluster():
    with Cluster("--simulate", "nodes=2,gpus=4", policy=POLICY) as cluster:
        yield cluster


def link_of(cluster, user):
    return cluster.neap("dashboard", token=cluster.neap(f"token create --user {user}"))


def photograph(page, name):
    page.screenshot(path=SOURCE / f"target/screenshots/{name}.png", full_page=True)


def expect_gpus(page, **counts):
    for kind, count in counts.items():
        expect(page.locator(f".map .gpu.{kind}")).to_have_count(count)


def test_a_squeeze_is_watched_and_a_hold_is_explained(visit):
    with Cluster("--simulate", "nodes=10,gpus=8", policy=POLICY) as cluster:
        server = ["--", "sh", "-c", "exec python3 -S -m http.server -b 127.0.0.1 $PORT"]
        cluster.neap("serve llama-70b --user bob -g 4 --min-gpu 8 --max-gpu 64", *server)
        cluster.neap("serve embedder --user carol -g 2 --min-gpu 2 --max-gpu 8", *server)
        page = visit(link_of(cluster, "alice"))
        expect_gpus(page, minimum=10, surplus=62, free=8)
        assert "token" not in page.url
        expect(page.get_by_text("simulated", exact=True)).to_be_visible()
        llama = page.get_by_role("region", name="llama-70b")
        expect(llama).to_contain_text("16 replicas on 64 GPUs, 16 ready")

        cluster.neap(f"submit --user alice --name pretrain -N 3 -g 8 {SLEEP}")
        expect_gpus(page, guaranteed=24, minimum=10, surplus=46, free=0)
        cluster.neap(f"submit --user carol --name lr-sweep -g 2 --array 1-40%6 --preemptible {SLEEP}")
        expect_gpus(page, guaranteed=24, preemptible=12, minimum=10, surplus=34)
        replicas = until(lambda: (count := cluster.job(1)["replicas"]) <= 10 and count, "the squeeze")
        expect(llama.get_by_role("img")).to_have_attribute("aria-label", re.compile(rf"16, .*\b{replicas}$"))

        cluster.neap(f"submit --user alice --name fine-tune -g 4 {SLEEP}")
        cluster.neap(f"submit --user alice --name evaluate -g 1 --after 3 {SLEEP}")
        waiting = page.get_by_role("region", name="Waiting")
        expect(waiting).to_contain_text("max_gpus is 24, 24 are in use, this job needs 4")
        expect(waiting).to_contain_text("it waits for job 3 to succeed")
        expect(waiting).to_contain_text("6 running, 34 waiting; the next element is held")
        photograph(page, "cluster")
        page.set_viewport_size({"width": 390, "height": 800})
        photograph(page, "phone")
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        page.set_viewport_size({"width": 1280, "height": 800})

        waiting.get_by_role("row", name="fine-tune").get_by_role("link").click()
        expect(page.get_by_role("region", name="Job")).to_contain_text("To clear it")
        page.get_by_role("link", name="Limits").click()
        expect(page.get_by_role("row", name="alice")).to_contain_text("24 of 24")
        expect(page.get_by_role("region", name="Banks")).to_contain_text("24 of 48")
        photograph(page, "limits")
        page.get_by_role("link", name="Models").click()
        page.get_by_role("link", name="llama-70b").click()
        expect(page.get_by_role("region", name="History")).to_contain_text("by job 3")
        photograph(page, "model")


def test_an_owner_scales_pauses_and_cancels_and_another_user_is_refused(cluster, visit):
    cluster.neap("serve model --user alice --max-gpu 4 --", "sh", "-c", "echo private words; exec sleep 600")
    owner, other = visit(link_of(cluster, "alice")), visit(link_of(cluster, "bob"))
    for page in owner, other:
        page.on("dialog", lambda dialog: dialog.accept())
        page.get_by_role("link", name="model", exact=True).click()
    expect(owner.get_by_role("region", name="Output")).to_contain_text("private words")
    expect(other.get_by_role("region", name="Output")).to_contain_text("job 1 is alice's")
    expect(other.get_by_role("button", name="Cancel job")).to_have_count(0)
    # The page only hides the button. It is the coordinator that refuses.
    other.locator("button.danger").dispatch_event("click")
    expect(other.get_by_text("Could not cancel it: job 1 is alice's")).to_be_visible()
    assert "private" not in other.content() and cluster.job(1)["state"] == "running"
    photograph(other, "refused")

    owner.get_by_label("Maximum replicas").fill("2")
    owner.get_by_role("button", name="Scale").click()
    cluster.expect(1, replicas=2)
    for button, state in ("Pause", "paused"), ("Resume", "running"), ("Cancel job", "cancelled"):
        owner.get_by_role("button", name=button).click()
        expect(other.get_by_role("region", name="Job").locator(".state")).to_have_text(state)
    expect(owner.get_by_role("button", name="Cancel job")).to_have_count(0)


def test_a_visitor_without_a_live_token_sees_nothing(cluster, visit):
    expect(visit(f"{cluster.url}/").get_by_text("neap dashboard")).to_be_visible()
    link = link_of(cluster, "alice")
    leaving, staying = visit(link), visit(link)
    expect_gpus(staying, free=8)
    leaving.get_by_role("button", name="Log out").click()
    for page in leaving, staying:
        expect(page.get_by_role("region", name="Log in")).to_be_visible()
        expect_gpus(page, free=0)


def test_a_stopped_coordinator_is_reported_and_is_no_script_error(cluster, visit):
    cluster.neap("submit -g 1 -- sh -c", "echo last words; exec sleep 600")
    overview, job = visit(cluster.neap("dashboard")), visit(cluster.neap("dashboard"))
    expect_gpus(overview, guaranteed=1)
    job.locator(".map .gpu.guaranteed").click()
    expect(job.get_by_role("region", name="Output")).to_contain_text("last words")
    cluster.up.terminate()
    cluster.up.wait()
    for page in overview, job:
        expect(page.get_by_text("This page is not up to date: the coordinator does not answer")).to_be_visible()


def test_hostile_names_and_output_stay_text(cluster, visit):
    name = "<script>alert(1)</script><img src=x>"
    output = r"\033[31mred\033[0m \033]0;title\007 \377\376 <b>bold</b>\n10%%\r99%%\n"
    cluster.neap("submit --name", name, "--", "sh", "-c", f"seq 100000; printf '{output}'")
    cluster.neap("wait 1")
    page = visit(cluster.neap("dashboard"))
    page.get_by_role("link", name="Jobs", exact=True).click()
    page.get_by_label("Show").select_option("finished")
    expect(page.get_by_role("cell", name=name)).to_be_visible()
    page.get_by_role("link", name="1", exact=True).click()
    expect(page.get_by_role("heading", level=1)).to_have_text(name)
    expect(page.locator("pre")).to_contain_text("red \\x1b]0;title\\x07 �� <b>bold</b>\n99%\n")
    expect(page.get_by_text("This is only its end")).to_be_visible()
    assert page.locator("main script, main img, main b").count() == 0
    photograph(page, "hostile")


def test_the_keyboard_alone_reaches_a_job_and_cancels_it_in_the_dark(cluster, visit):
    cluster.neap(f"submit -g 1 {SLEEP}")
    cluster.neap(f"submit -g 3 --name wanted {SLEEP}")
    page = visit(cluster.neap("dashboard"), "dark")
    page.on("dialog", lambda dialog: dialog.accept())
    expect_gpus(page, guaranteed=4)

    def tab_to(selector):
        until(lambda: page.keyboard.press("Tab") or page.locator(f"{selector}:focus").count(), selector)

    def background():
        return page.evaluate("getComputedStyle(document.body).backgroundColor")

    assert background() == "rgb(17, 20, 24)"
    photograph(page, "dark")
    tab_to("#theme")
    page.keyboard.press("Enter")
    assert background() == "rgb(244, 245, 247)"
    tab_to(".gpu")
    page.keyboard.press("ArrowRight")
    # The keyboard focus survives a change to the map.
    cluster.neap("cancel 1")
    expect_gpus(page, guaranteed=3)
    expect(page.locator(".pointed")).to_have_text("sim-1 GPU 1: guaranteed, job 2")
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", level=1)).to_have_text("wanted")
    tab_to("button.danger")
    page.keyboard.press("Enter")
    cluster.expect(2, state="cancelled")


def test_a_thousand_nodes_and_ten_thousand_jobs_fit_the_page(cluster, visit):
    with PretendNodes(cluster, 998, {7: "foreign", 8: "lost"}):
        page = visit(cluster.neap("dashboard"))
        expect(page.get_by_role("heading", name="7,992 GPUs on 1,000 nodes")).to_be_visible()
        cluster.neap("drain sim-1")
        cluster.neap("drain sim-2")
        cluster.neap(f"submit -N 600 -g 8 --name giant {SLEEP}")
        cluster.neap(f"submit -g 8 --user alice --name sweep --array 1-9000 {SLEEP}")
        job = {"command": ["true"], "gpus": 1, "user": "alice"}

        def submit(numbers):
            with cluster.api() as api:
                for number in numbers:
                    api.post(f"{cluster.url}/v1/jobs", json={**job, "name": f"one-{number}"}).raise_for_status()

        list(ThreadPoolExecutor(32).map(submit, [range(start, 999, 32) for start in range(32)]))
        expect(page.get_by_role("link", name="9,996 held, 4 starting")).to_be_visible()
        expect_gpus(page, guaranteed=4824, foreign=1, unhealthy=1, unavailable=8)
        photograph(page, "large")
        page.get_by_label("Find a node").fill("node-997")
        expect(page.locator(".map .gpu")).to_have_count(8)

        page.get_by_role("link", name="Jobs", exact=True).click()
        expect(page.locator("tbody tr")).to_have_count(50)
        photograph(page, "jobs")
        page.get_by_role("button", name="Next").click()
        expect(page.get_by_text("page 2")).to_be_visible()
        page.get_by_label("Name").fill("one-998")
        expect(page.locator("tbody tr")).to_have_count(1)
        expect(page.locator("tbody")).to_contain_text("max_gpus is 24")


def test_a_page_on_another_origin_streams_a_chat_only_with_a_token(browser, cluster):
    cluster.neap("serve m --public --wait -- python3", str(SOURCE / "examples/stand-in/model.py"), "m")
    page = browser.new_page()
    # Unlike the dashboard's own, this page may connect anywhere.
    page.goto(f"{cluster.read('gateway.url').replace('127.0.0.1', 'localhost')}/health")
    script = """([url, headers]) => fetch(url, {
        method: "POST",
        headers: {"Content-Type": "application/json", ...headers},
        body: JSON.stringify({model: "m", messages: [{role: "user", content: ""}], max_tokens: 2, stream: true}),
    }).then(reply => reply.text(), () => "blocked")"""
    url, token = f"{cluster.read('gateway.url')}/v1/chat/completions", cluster.read("gateway.token")
    assert page.evaluate(script, [url, {"Authorization": f"Bearer {token}"}]).endswith("data: [DONE]\n\n")
    assert page.evaluate(script, [url, {}]) == "blocked"
    page.close()
