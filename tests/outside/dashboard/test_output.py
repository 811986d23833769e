"""A job's output."""

from cluster import until
from pages import expect_to_fit_a_phone, go, photograph, region
from playwright.sync_api import expect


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


def test_progress_bars_keep_their_lines_and_live_text_can_be_selected(cluster, visit):
    script = r"""
import itertools, os, sys, time
print("the settings")
for step in range(50000):
    sys.stdout.write(f"\router {step} {'#' * 60}\n\rinner {step}\x1b[A")
print("\x1b[", end="", flush=True)
while not os.path.exists("go"):
    time.sleep(0.02)
print("B\x1b[0m")
for tick in itertools.count():
    print("tick", tick, flush=True)
    time.sleep(0.1)
"""
    cluster.neap("submit -- python3 -S -c", script)
    until(lambda: "inner 49999" in cluster.neap("logs 1"), "the bars")
    page = visit(cluster.neap("dashboard"))
    go(page, "#/jobs/1")
    text, bars = page.locator("pre"), f"the settings\nouter 49999 {'#' * 60}\ninner 49999"
    expect(text).to_contain_text("inner 49999")
    assert text.text_content() == bars
    text.dblclick(position={"x": 60, "y": 20})
    (cluster.folder / "go").touch()
    until(lambda: "tick 1" in cluster.neap("logs 1"), "more output")
    for _ in range(2):
        page.wait_for_event("response", lambda reply: "/output?" in reply.url)
    assert page.evaluate("getSelection().toString()").strip() == "settings"
    expect(page.get_by_text("New output waits while text is selected")).to_be_visible()
    page.get_by_role("heading", name="Output").click()
    expect(text).to_contain_text(f"{bars}\ntick 0\ntick 1")


def test_the_rank_that_failed_is_shown_first(cluster, visit):
    script = "echo rank $NEAP_RANK; [ $NEAP_RANK = 1 ] && exit 3; exec sleep 600"
    cluster.neap("submit -N 2 -g 1 -- sh -c", script)
    cluster.expect(1, state="failed")
    page = visit(cluster.neap("dashboard"))
    go(page, "#/jobs/1")
    expect(page.locator("pre")).to_have_text("rank 1")
    expect(page.locator("option:checked:text('rank')")).to_have_text("rank 1, attempt 1, failed")
    expect(region(page, "Tasks").locator("td:first-child")).to_have_text(["1", "0"])
    photograph(page, "failed")
    expect_to_fit_a_phone(page, "failed")
