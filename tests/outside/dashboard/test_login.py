"""Logging in and out, and who may call what from a browser."""

import json
import re

from cluster import SOURCE, until
from pages import SLEEP, expect_gpus, link_of, photograph, region
from playwright.sync_api import expect


def test_a_visitor_without_a_live_token_sees_nothing(cluster, visit):
    expect(visit(f"{cluster.url}/").get_by_text("neap dashboard")).to_be_visible()
    link = link_of(cluster, "alice")
    leaving, staying = visit(link), visit(link)
    expect_gpus(staying, free=8)
    leaving.get_by_role("button", name="Log out").click()
    for page in leaving, staying:
        expect(page.get_by_role("region", name="Log in")).to_be_visible()
        expect_gpus(page, free=0)


def test_each_tab_keeps_its_user_and_its_page_whatever_link_is_opened(cluster, visit):
    cluster.neap(f"submit --name wanted {SLEEP}")
    asking = visit(f"{cluster.url}/#/jobs/1")
    expect(region(asking, "Log in")).to_be_visible()
    first = visit(link_of(cluster, "alice"), beside=asking)
    for page in first, asking:
        expect(page.get_by_role("heading", level=1)).to_have_text("wanted")
    asking.close()

    second = visit(link_of(cluster, "bob"), beside=first)
    expect(second.locator("#who")).to_have_text("bob")
    first.reload()
    expect(first.locator("#who")).to_have_text("alice")

    revoked = json.loads(cluster.neap("dashboard --json"))
    cluster.neap(f"token revoke {revoked['id']}")
    first.goto(revoked["url"])
    expect(first.locator("#trouble")).to_contain_text("That link has expired, was revoked")
    expect(first.get_by_role("heading", level=1)).to_have_text("wanted")
    expect(first.locator("#who")).to_have_text("alice")

    first.get_by_role("button", name="Log out").click()
    first.reload()
    expect(region(first, "Log in")).to_be_visible()
    photograph(first, "login")
    second.reload()
    expect(second.locator("#who")).to_have_text("bob")


def test_logging_out_in_an_outage_says_so_and_revokes_the_link_afterwards(cluster, visit):
    link = cluster.neap("dashboard")
    page = visit(link)
    expect_gpus(page, free=8)
    page.context.set_offline(True)
    page.get_by_role("button", name="Log out").click()
    expect(page.locator("#trouble")).to_contain_text(re.compile("still works.*does not answer.*neap token revoke"))
    expect_gpus(page, free=0)
    token = link.split("=")[1]
    cluster.neap("jobs", token=token)
    # Any later visit finishes the work.
    page.goto("about:blank")
    page.context.set_offline(False)
    page.goto(cluster.url)
    until(lambda: "revoked" in cluster.attempt("jobs", token=token).stderr, "the revocation")
    expect(page.locator("#trouble")).to_be_hidden()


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
