//! Jobs in images: what they see, and that all else works as without one.

mod cache;
pub mod making;

use std::fs;

use making::{add_layout, derive, shell, with_images};
use serde_json::json;

use crate::cluster::{assert_fails, await_death, idle, succeed, text};
use crate::discovery::{node_name, with_driver};

const IMAGE: &str = "--image oci:oci:one";

#[test]
fn a_job_sees_the_image_its_folder_its_home_and_its_mounts_and_leaves_nothing_else() {
    let Some(cluster) = with_images("nodes=1,gpus=1") else { return };
    let (home, data) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    fs::write(data.path().join("file"), "data\n").unwrap();
    let data = data.path().display();
    let script = "cat /version /in/file; echo $PATH $FROM_IMAGE $INHERITED ${LD_PRELOAD:-none} $(id -u); \
                  touch here ~/there /elsewhere /tmp/elsewhere; touch /in/new 2>/dev/null || echo read-only; ls /usr/bin/perl";
    let mut run = cluster.with_script(&format!("run {IMAGE} --mount {data}:/in:ro"), script);
    run.env("HOME", home.path()).env("FROM_IMAGE", "caller").env("INHERITED", "yes").env("LD_PRELOAD", "libm.so.6");
    let ran = run.output().unwrap();
    let (said, uid) = (text(&ran.stdout), nix::unistd::geteuid());
    assert!(
        said.starts_with("one\ndata\n/opt/bin:/bin:") && said.ends_with(&format!(" image yes none {uid}\nread-only\n")),
        "{ran:?}"
    );
    assert_fails(ran, 1, &["neap: pulling oci:oci:one", "neap: pulled", "/usr/bin/perl: No such file"]);
    assert!(cluster.path("here").exists() && home.path().join("there").exists());

    let again = "echo $FROM_IMAGE; ls /elsewhere /tmp/elsewhere 2>/dev/null; true";
    let ran = cluster.with_script(&format!("run {IMAGE} --env FROM_IMAGE=chosen"), again).output().unwrap();
    assert_eq!((text(&ran.stdout), text(&ran.stderr)), ("chosen\n".to_owned(), String::new()));
    assert_eq!(cluster.neap(&format!("run {IMAGE}")), "own command in /app");
    assert_eq!(cluster.neap(&format!("run {IMAGE} --image-workdir /opt -- pwd")), "/opt");
    assert_eq!(cluster.neap(&format!("run {IMAGE} -- -c pwd")), "/app");
    fs::write(cluster.path("job.toml"), format!("image = 'oci:oci:one'\nmount = ['{data}']\ngpu_memory = '1G'"))
        .unwrap();
    assert_eq!(cluster.neap(&format!("run -f job.toml -- cat {data}/file")), "data");
    shell(&cluster, "skopeo copy -q oci:oci:one docker-archive:saved.tar:lab/tool:one && gzip -k saved.tar");
    shell(&cluster, "skopeo copy -q --dest-compress-format zstd docker-archive:saved.tar oci:zstd:one");
    for archive in ["saved.tar", "./saved.tar.gz", "oci:zstd"] {
        assert_eq!(cluster.neap(&format!("run --image {archive} -- cat /version")), "one");
    }
}

#[test]
fn signals_exec_steps_and_an_agents_restart_work_in_an_image() {
    let Some(cluster) = with_images("nodes=2,gpus=1") else { return };
    let script =
        "trap 'echo $NEAP_RANK >> terms; exit' TERM; touch /made; echo $$ >> pids; while sleep 0.05; do :; done";
    let job = cluster.script(&format!("submit -N 2 {IMAGE}"), script);
    let pids = cluster.pids("pids", 2);
    cluster.crash("sim-1");
    assert_eq!(cluster.neap(&format!("exec {job} --rank 1 -- ls /made /version")), "/made\n/version");
    assert_eq!(cluster.neap(&format!("step --job {job} -- ls /made")), "/made\n/made");
    assert_eq!(cluster.neap(&format!("exec {job} -- neap step -- cat /version")), "one\none");
    making::with_version(&cluster, "two");
    assert_eq!(cluster.neap(&format!("step --job {job} --image oci:oci:two -- cat /version")), "two\ntwo");
    let shown = cluster.expect(&job, json!({"state": "running", "attempt": 1, "image": "oci:oci:one"}));
    assert!(shown["image_digest"].as_str().unwrap().starts_with("sha256:"));
    cluster.neap(&format!("cancel {job}"));
    cluster.lines("terms", 2);
    pids.into_iter().for_each(await_death);

    let deaf = cluster.script(&format!("submit --grace 1s {IMAGE}"), &format!("trap '' TERM; {}", idle("deaf")));
    let pid = cluster.pids("deaf", 1)[0];
    cluster.neap(&format!("cancel {deaf}"));
    await_death(pid);
    cluster.script(&format!("serve model -g 0 --public --wait {IMAGE}"), "exec httpd -f -p $PORT -h /");
    let endpoint = cluster.json("show model")["endpoint"].as_str().unwrap().trim_end_matches('/').to_owned();
    cluster.neap("update model --expose /version");
    crate::cluster::eventually(|| match shell(&cluster, &format!("busybox wget -qO- {endpoint}/version || true")) {
        said if said == "one" => Ok(()),
        said => Err(said),
    });
}

#[test]
fn slurms_commands_take_pyxiss_options() {
    let Some(cluster) = with_images("nodes=2,gpus=1") else { return };
    cluster.neap("slurm link bin");
    making::with_version(&cluster, "two");
    let sh = |script: &str| succeed(crate::slurm::shell(&cluster, script));
    let flags = "--container-image=oci:oci:one --container-mounts=$PWD/bin:/links:ro --container-workdir=/links";
    assert_eq!(
        sh(&format!("FROM_IMAGE=own srun -N2 {flags} sh -c 'echo $FROM_IMAGE $SLURM_NNODES $PWD'")),
        "image 2 /links\nimage 2 /links"
    );
    assert_eq!(sh(&format!("FROM_IMAGE=own srun {flags} --container-env=FROM_IMAGE sh -c 'echo $FROM_IMAGE'")), "own");
    let inside = "#!/bin/sh\n#SBATCH -N 2 -o inside.out --container-image oci:oci:one\ncat /version; srun cat /version";
    let outside = "#!/bin/bash\n#SBATCH -o outside.out\nls /version 2>/dev/null\nsrun --container-image oci:oci:two cat /version 2>/dev/null";
    for (script, name, wanted) in [(inside, "inside", vec!["one"; 3]), (outside, "outside", vec!["two"])] {
        fs::write(cluster.path(name), script).unwrap();
        sh(&format!("sbatch --wait ./{name}"));
        let output = cluster.read(&format!("{name}.out"));
        assert_eq!(Vec::from_iter(output.lines().filter(|line| !line.starts_with("neap: "))), wanted, "{output}");
    }
}

#[test]
fn the_nodes_driver_comes_in_by_its_cdi_specification() {
    let cluster = with_driver("GPU-a", "");
    if !add_layout(&cluster) {
        return;
    }
    let driver = tempfile::tempdir().unwrap();
    let folder = driver.path().display();
    cluster.reconfigure(&node_name(&cluster), &format!("cdi_folders = ['{folder}']"));
    let look = "echo $CUDA_VISIBLE_DEVICES $OF_DRIVER; cat /usr/lib/libcuda.so.1 ${LD_LIBRARY_PATH##*:}/libcuda.so.1 /usr/lib/libcuda.so";
    let run = |gpus| cluster.with_script(&format!("run -g {gpus} {IMAGE}"), look).output().unwrap();
    assert_fails(run(1), 1, &["no CDI specification", "nvidia-ctk cdi generate"]);
    shell(&cluster, &format!("cd {folder}; echo driver >libcuda.so.580.1; ln -s libcuda.so.580.1 libcuda.so.1"));
    let specification = format!(
        "cdiVersion: 0.5.0\nkind: nvidia.com/gpu\ndevices: []\ncontainerEdits:\n  env: [OF_DRIVER=set]\n  mounts:\n  \
         - {{hostPath: {folder}/libcuda.so.580.1, containerPath: /usr/lib/libcuda.so.580.1, options: [ro, bind]}}\n  hooks:\n  \
         - {{hookName: createContainer, args: [hook, create-symlinks, --link, 'libcuda.so.1::/usr/lib/libcuda.so']}}\n"
    );
    fs::write(driver.path().join("nvidia.yaml"), specification).unwrap();
    assert_eq!(text(&run(1).stdout), "0 set\ndriver\ndriver\ndriver\n");
    assert_fails(run(0), 1, &["libcuda.so.1"]);
    fs::remove_file(driver.path().join("libcuda.so.580.1")).unwrap();
    assert_fails(run(1), 1, &["out of date", "nvidia-ctk cdi generate"]);
}

#[test]
fn a_missing_or_hostile_image_fails_its_job_and_writes_nothing_outside() {
    let Some(cluster) = with_images("nodes=1,gpus=1") else { return };
    let victim = tempfile::tempdir().unwrap();
    let outside = victim.path().display();
    fs::write(victim.path().join("passwd"), "kept").unwrap();
    let up = "../".repeat(20);
    derive(&cluster, "dots", &format!("echo x >file; tar -P -cf layer.tar --transform 's,^,{up}{outside}/,' file"));
    derive(
        &cluster,
        "link",
        &format!(
            "ln -s {outside} way; tar -cf layer.tar way; rm way; mkdir way; echo x >way/file; tar -rf layer.tar way/file"
        ),
    );
    // neap itself writes an image's /etc/passwd, and makes its mount points.
    derive(&cluster, "etc", &format!("ln -s {outside} etc; ln -s {outside} mnt; tar -cf layer.tar etc mnt"));
    derive(
        &cluster,
        "setuid",
        "mkdir -m 0 closed; cp /bin/busybox su; chmod 6755 su; tar --ignore-failed-read -cf layer.tar su closed",
    );
    for tag in ["dots", "link", "etc", "setuid"] {
        let job = cluster
            .neap(&format!("submit --image oci:oci:{tag} --mount {outside} --mount {outside}:/mnt/inner -- true"));
        cluster.attempt(&format!("wait {job}"));
    }
    assert_eq!(shell(&cluster, &format!("cd {outside}; ls; cat passwd")), "passwd\nkept");
    cluster.script("submit --image oci:oci:setuid", &idle("pids"));
    cluster.pids("pids", 1);
    // Its owner can remove the cache. Scratch folders may vanish while `find` looks.
    assert_eq!(shell(&cluster, "cd state/nodes/sim-1/images; find . -type d ! -perm -700 || true"), "");

    derive(&cluster, "broken", "head -c 9999 /dev/urandom >layer.tar");
    shell(&cluster, "echo text >text.tar; umoci new --image oci:empty");
    for (flags, cause) in [
        ("oci:nowhere:one -- true", "/nowhere; put it where"),
        ("oci:state:one -- true", "no OCI layout"),
        ("./oci -- true", "write oci:./oci:TAG"),
        ("oci:oci:absent -- true", "no such tag; name one of its tags"),
        ("oci:oci:broken -- true", "says:"),
        ("absent.tar -- true", "absent.tar; put it where"),
        ("text.tar -- true", "skopeo says:"),
        ("oci:oci:empty", "no command of its own"),
        ("oci:oci:one --mount /absent -- true", "cannot mount /absent"),
    ] {
        assert_fails(cluster.attempt(&format!("run --image {flags}")), 1, &["cannot use the image", cause]);
    }
    assert_fails(cluster.attempt(&format!("run {IMAGE} -- perl")), 127, &["perl"]);
    assert_fails(cluster.attempt("run --image a.sqsh"), 2, &["runs OCI images"]);
    assert_fails(cluster.attempt("run --mount /data -- true"), 1, &["--image"]);
    cluster.expect_node("sim-1", "ready", "");
    assert_eq!(cluster.neap(&format!("run {IMAGE} -- cat /version")), "one");
}
