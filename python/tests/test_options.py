from datetime import datetime, timedelta, timezone
from importlib import metadata, resources
from typing import Literal, get_origin

import pytest

import neap
from neap._submission import field_of, fields

OPTIONS = {**neap.SubmitOptions.__annotations__, **neap.ServeOptions.__annotations__}


@pytest.fixture(scope="module")
def schemas(personal):
    return neap.Client(personal.url)._api.get("/openapi.json").json()["components"]["schemas"]


def test_every_option_is_a_field_of_a_submission(schemas):
    def exists(path, schema):
        found = schema["properties"].get(path[0])
        return found is not None and (len(path) == 1 or exists(path[1:], schemas[found["$ref"].split("/")[-1]]))

    assert [option for option in OPTIONS if not exists(field_of(option), schemas["Submission"])] == []


def test_every_declared_type_can_be_converted():
    assert all(kind in neap._values.CONVERTERS or get_origin(kind) is Literal for kind in OPTIONS.values())


def test_the_wheel_is_typed_and_has_the_version_of_the_cluster():
    assert resources.files("neap").joinpath("py.typed").is_file()
    assert neap.Client()._api.get("/v1/status").json()["version"].split()[0] == metadata.version("neap")


def test_options_ask_for_what_the_flags_do(cluster):
    earlier = neap.submit(["true"], paused=True)
    begin = datetime.now(timezone(timedelta(hours=2))).replace(microsecond=0) + timedelta(days=1)
    ours = neap.submit(
        ["true"],
        gpus=2,
        memory="1.5GiB",
        time=timedelta(minutes=90),
        grace="5s",
        processes_per_gpu=2,
        on_nodes=["sim-2"],
        after=earlier,
        preemptible=True,
        begin=begin,
        comment=None,
    )
    flags = "-g 2 -m 1.5GiB -t 90m --grace 5s --processes-per-gpu 2 --on-nodes sim-2 --preemptible"
    theirs = neap.job(
        cluster.neap("submit", *flags.split(), "--after", earlier.id, "--begin", begin.isoformat(), "true")
    )
    assert ours.status().raw["request"] == theirs.status().raw["request"]
    earlier.cancel()
    with pytest.raises(neap.JobCancelled, match=f"job {earlier.id}"):
        ours.wait(30, check=True)


def test_containers_and_shares_of_a_gpu_take_the_form_of_the_api():
    options = {"image": "ubuntu", "mount": ["/a:/b"], "image_workdir": "/b", "mig": "1g.10gb"}
    body = neap._submission.build([], {**options, "gpu_memory": "10G"}, neap.SubmitOptions)
    assert {**options, "gpu_memory_bytes": 10 << 30}.items() <= body.items()
    assert "command" not in body


@pytest.mark.parametrize(("size", "count"), [("16G", 16 << 30), (".5 mb", 1 << 19), ("3B", 3), (1 << 30, 1 << 30)])
def test_sizes_are_powers_of_1024(size, count):
    assert fields({"memory": size}, neap.SubmitOptions) == {"memory_bytes": count}


@pytest.mark.parametrize(
    ("command", "options", "kind", "said"),
    [
        ("python train.py", {}, TypeError, "give a list"),
        ([], {}, ValueError, "no command"),
        (["sleep", 5], {}, TypeError, "cannot be 5; give a string"),
        (["true"], {"gpu": 1}, TypeError, "did you mean 'gpus'"),
        (["true"], {"max_wait": "1s"}, TypeError, "neap.SubmitOptions lists them"),
        (["true"], {"gpus": 0.5}, TypeError, "gpus cannot be 0.5; give a whole number"),
        (["true"], {"nice": -1}, ValueError, "give 0 or more"),
        (["true"], {"memory": 16}, ValueError, "with a unit"),
        (["true"], {"memory": "16 gigs"}, ValueError, "with a unit"),
        (["true"], {"time": 60}, TypeError, "with a unit"),
        (["true"], {"env": {"SEED": 1}}, TypeError, "SEED.*give a string"),
        (["true"], {"run_on": "all"}, ValueError, "choose from 'each'"),
        (["true"], {"time": "soon"}, neap.ApiError, "write it like 90s"),
    ],
)
def test_bad_input_names_the_cause_and_the_remedy(command, options, kind, said):
    with pytest.raises(kind, match=said):
        neap.submit(command, **options)
