"""Finding a job."""

from cluster import until
from pages import SLEEP, go, open_job, photograph, region
from playwright.sync_api import expect


def test_an_archived_element_is_found_by_state_and_by_id(hasty, visit):
    # Another test leaves nodes here that run nothing.
    array = hasty.neap("submit --name grid --on-nodes sim-1 --array 1-4 -- sh -c", "[ $NEAP_ARRAY_INDEX != 3 ]")
    page = visit(hasty.neap("dashboard"))
    with hasty.api() as api:
        until(lambda: api.get(f"{hasty.url}/v1/jobs?recent=true&fold=true&name=grid").json() == [], "the archive")
    go(page, "#/jobs")
    page.get_by_label("Show").select_option("failed")
    page.get_by_role("row", name="grid").get_by_role("link").click()
    elements = region(page, "Elements")
    expect(elements.get_by_role("link")).to_have_text([f"{array}_{index}" for index in range(1, 5)])
    photograph(page, "array")
    elements.get_by_label("Show").select_option("failed")
    expect(elements.get_by_role("link")).to_have_text([f"{array}_3"])

    open_job(page, f" {array}_3 ")
    expect(page).to_have_title(f"grid (job {array}_3, failed) · neap")
    page.go_back()
    expect(elements.get_by_role("link")).to_have_text([f"{array}_3"])
    for reference in "99999", "a/b?c", "..":
        open_job(page, reference)
        expect(region(page, "No such job")).to_contain_text("Could not open it")
    expect(page.locator("#trouble")).to_be_hidden()


def test_a_search_ignores_case_takes_commas_and_outlasts_back(cluster, visit):
    for user, name in ("alice", "LR=3,Wd=1"), ("bob", "lr=3,wd=1"), ("alice", "wd=1"), ("alice", "Élan*"):
        cluster.neap(f"submit --user {user} --name {name} {SLEEP}")
    page = visit(cluster.neap("dashboard"))
    go(page, "#/jobs")
    found, search = page.locator("tbody a"), page.get_by_label("Search")
    page.get_by_label("Show").select_option("all")
    for words, ids in ("lr=3,WD", ["2", "1"]), ("élan*", ["4"]), ("Alice 3,wd", ["1"]):
        search.fill(words)
        expect(found).to_have_text(ids)
    found.click()
    expect(page.get_by_role("heading", level=1)).to_have_text("LR=3,Wd=1")
    page.go_back()
    expect(found).to_have_text(["1"])
    expect(search).to_have_value("Alice 3,wd")
    expect(page.get_by_label("Show")).to_have_value("all")
    search.fill("a " * 17)
    expect(region(page, "Jobs")).to_contain_text("a search may have 16 words")
    with cluster.api() as api:
        assert [job["id"] for job in api.get(f"{cluster.url}/v1/jobs?name=WD=1,wd=1").json()] == [3]


def test_a_second_page_outlasts_back_and_gives_way_to_the_first_when_it_empties(cluster, visit):
    for _ in range(11):
        cluster.neap(f"submit --begin +1h {SLEEP}")
    page = visit(cluster.neap("dashboard"))
    waiting = region(page, "Waiting")
    waiting.get_by_role("button", name="Next").click()
    waiting.get_by_role("link", name="11").click()
    page.go_back()
    expect(waiting.get_by_role("link")).to_have_text(["11"])
    cluster.neap("cancel 11")
    expect(waiting.get_by_role("link")).to_have_count(10)
