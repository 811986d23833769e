"""Each service's /metrics, the sample alerts and the Grafana dashboard, judged by promtool."""

import json
import re
import subprocess

import requests
from cluster import SOURCE, Cluster, program, stand_in_driver, until

RULES = SOURCE / "examples/prometheus/alerts.yml"
GRAFANA = SOURCE / "examples/grafana/neap.json"


def promtool(*words, text=""):
    done = subprocess.run([program("promtool"), *words], input=text, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


def scrape(cluster, service, wanted):
    def page():
        urls = re.findall(r"serving metrics on (\S+)", cluster.read(f"{service}.log"))
        text = urls and requests.get(urls[-1], proxies={"http": ""}).text
        return text if all(line in text for line in wanted) else None

    return until(page, f"{wanted} from {service}")


def test_every_service_has_sound_metrics_and_the_samples_use_only_those(tmp_path):
    driver = stand_in_driver(tmp_path, "GPU-a\nGPU-b lost")
    policy = "[[bank]]\nname = 'a \"b\"'\ngpu_quota = 3\ntotal_gpu_hours = 2"
    with Cluster(policy=policy, environment=driver) as cluster:
        node = cluster.neap("nodes").splitlines()[1].split()[0]
        for service in "coordinator", "gateway", node:
            cluster.restart_with(service, "metrics_listen = '127.0.0.1:0'")
        scrape(cluster, "coordinator", ["neap_leading 1"])
        scrape(cluster, "gateway", ["neap_gateway_has_routes 1"])
        cluster.neap("run --name a-secret-name --user someone -- true")
        cluster.neap("serve model --public --wait --", "sh", "-c", "exec python3 -m http.server -b 127.0.0.1 $PORT")
        for name in "model", "made-up":
            cluster.api().get(f"{cluster.read('gateway.url')}/{name}/")

        counts = ['neap_gpus{state="minimum"} 1', 'neap_gpus{state="unhealthy"} 1', 'neap_jobs{state="running"} 1']
        counts += ['neap_jobs_finished_total{state="succeeded"} 1', r'neap_bank_quota_gpus{bank="a \"b\""} 3']
        replies = ['replies_total{model="model",status="2xx"} 1', 'replies_total{model="",status="4xx"} 1']
        gpus = ["neap_agent_tasks 1", 'neap_gpu_utilisation_ratio{gpu="0",model="Stand-in GPU"} 0']
        pages = [
            scrape(cluster, "coordinator", counts),
            scrape(cluster, "gateway", replies),
            scrape(cluster, node, gpus),
        ]
        pages.append(cluster.api().get(f"{cluster.url}/metrics").text)

    for page in pages:
        promtool("check", "metrics", text=page)
        assert not re.search("a-secret-name|someone|made-up", page)
    served = set(re.findall(r"^neap_\w+", "\n".join(pages), flags=re.MULTILINE))
    assert set(re.findall(r"neap_\w+", RULES.read_text() + GRAFANA.read_text())) <= served
    documented = set(re.findall(r"`(neap_\w+)", (SOURCE / "docs/admin/monitoring.md").read_text()))
    assert {re.sub("_(bucket|sum|count)$", "", name) for name in served} == documented


def test_the_grafana_dashboard_has_sound_queries():
    panels = json.loads(GRAFANA.read_text().replace("$__rate_interval", "5m"))["panels"]
    queries = [target["expr"] for panel in panels for target in panel.get("targets", [])]
    rules = [{"record": f"query_{at}", "expr": query} for at, query in enumerate(queries)]
    assert len(rules) > 20
    promtool("check", "rules", "/dev/stdin", text=json.dumps({"groups": [{"name": "all", "rules": rules}]}))


def test_the_sample_alerts_fire_when_they_should():
    promtool("check", "config", str(RULES.with_name("prometheus.yml")))
    promtool("test", "rules", str(SOURCE / "tests/outside/alerts_test.yml"))
