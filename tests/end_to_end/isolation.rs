//! Jobs that run as their users. These need root, and use accounts that every system has.

mod units;

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use nix::sys::signal::Signal;
use nix::unistd::{Group, User, geteuid};
use serde_json::json;

use crate::cluster::{NEAP, Spawned, assert_fails, eventually, idle, is_alive, not_run, signal, succeed};
use crate::discovery::{await_states, join_with_driver, set_gpus};
use crate::programs::{copy_program, write_script};
use crate::site::Site;

/// A site whose folder anyone may write in. `n1` is set to run jobs as their users, but is not started.
fn shared_site(settings: &str) -> Option<Site> {
    if !geteuid().is_root() {
        not_run("needs root");
        return None;
    }
    let site = Site::running(0, "");
    fs::set_permissions(site.folder.path(), Permissions::from_mode(0o1777)).unwrap();
    site.edit("n1.toml", "run_as = 'agent'", settings);
    Some(site)
}

fn as_user(name: &str, program: impl AsRef<Path>) -> Command {
    let (user, mut command) = (User::from_name(name).unwrap().unwrap(), Command::new(program.as_ref()));
    command.uid(user.uid.as_raw()).gid(user.gid.as_raw());
    command
}

fn id(name: &str) -> String {
    let mut id = Command::new("id");
    id.arg(name);
    succeed(id)
}

/// Finds a user, other than root, who has a supplementary group.
fn member_of_a_group() -> Option<String> {
    let groups = fs::read_to_string("/etc/group").ok()?;
    let mut members =
        groups.lines().flat_map(|line| Group::from_name(line.split(':').next()?).ok()?).flat_map(|group| group.mem);
    members.find(|name| User::from_name(name).is_ok_and(|user| user.is_some_and(|user| !user.uid.is_root())))
}

#[test]
fn a_job_has_its_users_ids_and_groups_and_nothing_of_the_agents() {
    let Some(mut site) = shared_site("confine = false") else { return };
    let mut agent = Command::new("sh");
    agent.args(["-c", "exec \"$@\" 7< n1.toml", "sh", NEAP, "agent"]);
    site.start_as("n1", agent);
    assert_eq!(site.expect_node("n1", "ready", "")["unenforced"], json!(["GPUs", "cores", "memory", "ports", "tmp"]));
    assert!(site.read("n1.log").contains("not enforced: GPUs, cores, memory, ports, tmp, because `confine` is false"));
    match member_of_a_group() {
        Some(member) => assert_eq!(site.script(&format!("run --user {member}"), "id"), id(&member)),
        None => not_run("in part: no account here has a second group"),
    }
    let run = |script| site.script("run --user daemon", script);
    assert_eq!(run("id > /dev/stdout"), id("daemon"));
    assert_eq!(run("ls /proc/$$/fd; grep CapPrm /proc/$$/status"), "0\n1\n2\nCapPrm:\t0000000000000000");
    assert_eq!(run("kill -0 $PPID || ls /proc/$PPID/fd || ls n1 || echo kept out"), "kept out");

    let mut for_another = site.with_script("run --user daemon", "echo $USER $LOGNAME $HOME $OWN");
    for_another.env("USER", "root").env("OWN", "kept");
    let home = User::from_name("daemon").unwrap().unwrap().dir;
    assert_eq!(succeed(for_another), format!("daemon daemon {} kept", home.display()));
}

#[test]
fn root_and_unknown_users_fail_with_the_remedy_and_cost_the_node_nothing() {
    let Some(mut site) = shared_site("confine = false") else { return };
    site.join("n1");
    assert_fails(site.attempt("run -- true"), 1, &["jobs do not run as root", "allow_root = true"]);
    for _ in 0..3 {
        assert_fails(site.attempt("run --user no-such-one -- true"), 1, &["n1: this node has no user no-such-one"]);
    }
    site.kill("n1");
    site.configure("n1", "allow_root = true");
    site.join("n1");
    assert_eq!(site.script("run", "id -u"), "0");
}

#[test]
fn the_directory_and_the_path_are_used_only_as_the_user() {
    let Some(mut site) = shared_site("confine = false") else { return };
    site.join("n1");
    for (folder, mode) in [("closed", 0o700), ("open", 0o755)] {
        write_script(&site.path(folder).join("bin/tool"), &format!("echo {folder}"));
        fs::set_permissions(site.path(folder), Permissions::from_mode(mode)).unwrap();
    }
    let inside = site.command("run --user nobody -- true").current_dir(site.path("closed/bin")).output().unwrap();
    assert_fails(inside, 126, &["cannot enter the working directory", "that nobody may enter"]);
    let mut tool = site.command("run --user nobody -- tool");
    tool.env("PATH", std::env::join_paths([site.path("closed/bin"), site.path("open/bin")]).unwrap());
    assert_eq!(succeed(tool), "open");

    // The dynamic loader of each program that gets this variable writes a file, owned by the program's user.
    let mut traced = site.command("run --user nobody -- true");
    traced.env("LD_DEBUG", "libs").env("LD_DEBUG_OUTPUT", site.path("trace"));
    succeed(traced);
    let owners = site.script("run --user nobody", "stat -c %U trace.* | sort");
    assert_eq!(owners, "nobody\nroot", "only the job, and the client that submitted it");
}

#[test]
fn an_agent_that_is_not_root_runs_only_its_own_accounts_jobs_and_says_so() {
    let Some(mut site) = shared_site("") else { return };
    // Copy the binary, since the build folder may be closed to other users.
    copy_program(NEAP, &site.path("neap"));
    chown(site.path("n1.toml"), Some(User::from_name("nobody").unwrap().unwrap().uid.as_raw()), None).unwrap();
    let mut agent = as_user("nobody", site.path("neap"));
    agent.arg("agent");
    site.start_as("n1", agent);
    assert_eq!(
        site.expect_node("n1", "ready", "")["unenforced"],
        json!(["users", "GPUs", "cores", "memory", "ports", "tmp"])
    );
    assert!(site.read("n1.log").contains("because the agent is not root"));
    assert_eq!(site.script("run --user nobody", "id -un"), "nobody");
    let job = site.script("submit --user daemon", "touch ran");
    eventually(|| {
        let why = site.neap(&format!("why {job}"));
        let is_told = why.contains("it keeps off n1") && why.contains("cannot run a job as daemon; start it as root");
        is_told.then_some(()).ok_or(why)
    });
    assert_eq!(site.script("run --user nobody", "id -un"), "nobody");
    site.expect(&job, json!({"state": "queued"}));
    assert!(!site.path("ran").exists());
}

#[test]
fn another_users_process_does_not_pass_for_a_tasks_by_its_arguments_or_environment() {
    let Some(mut site) = shared_site("confine = false\nignore_programs = ['sleep']") else { return };
    join_with_driver(&mut site, "GPU-a");
    assert!(site.neap("nodes").contains("not enforced: GPUs, cores, memory"));
    let script = format!("echo $NEAP_TASK >> marker; echo $PPID >> shim; {}", idle("pid"));
    let job = site.script("submit -g 1 --user daemon", &script);
    let (task, marker) = (site.pids("pid", 1)[0], site.lines("marker", 1).remove(0));

    // Imitate the task's shim: `sh shim FOLDER TASK` runs the file called `shim`, and has the same arguments.
    fs::create_dir(site.path("own")).unwrap();
    fs::write(site.path("own/shim"), "exec 3<&0; sh -c 'echo $$ >> ../child; exec cat' <&3; true").unwrap();
    let mut lookalike = as_user("nobody", "sh");
    lookalike.arg("shim").arg(site.path("n1").canonicalize().unwrap()).arg(marker.rsplit('/').next().unwrap());
    lookalike.env("NEAP_TASK", &marker).current_dir(site.path("own")).stdin(std::process::Stdio::piped());
    let _lookalike = Spawned(lookalike.process_group(0).spawn().unwrap());
    let child = site.pids("child", 1)[0];
    let namesake = Spawned(as_user("nobody", "sleep").arg("600").spawn().unwrap());
    if fs::read_link("/proc/self/ns/pid").unwrap() != Path::new("pid:[4026531836]") {
        return not_run("is in a container, where NVML's process ids prove nothing");
    }
    set_gpus(&site, &format!("GPU-a compute={task} compute={child} compute={}", namesake.0.id()));
    let node = await_states(&site, &["foreign"]);
    let owners: Vec<_> = node["gpus"][0]["processes"].as_array().unwrap().iter().map(|each| &each["owner"]).collect();
    assert_eq!(owners[1..], ["foreign", "foreign"]);

    set_gpus(&site, "GPU-a");
    signal(site.pids("shim", 1)[0], Signal::SIGKILL);
    site.expect(&job, json!({"state": "failed"}));
    assert!(!is_alive(task) && is_alive(child));
}

#[test]
fn a_task_without_cores_borrows_those_that_nobody_has_reserved() {
    let Some(mut site) = shared_site("confine = false") else { return };
    if std::thread::available_parallelism().unwrap().get() < 2 {
        return not_run("needs two CPUs");
    }
    join_with_driver(&mut site, "GPU-a");
    let offered = site.json("nodes")[0]["cores"].as_u64().unwrap() as usize;
    let job = site.script("submit -g 1 --user nobody", &format!("nproc >> at-first; {}", idle("borrower")));
    assert_eq!(site.lines("at-first", 1), [offered.to_string()]);
    assert_eq!(site.json(&format!("show {job}"))["request"]["cores"], 1);

    let cpus_of = |file: &str| {
        let allowed = nix::sched::sched_getaffinity(nix::unistd::Pid::from_raw(site.pids(file, 1)[0] as i32)).unwrap();
        (0..nix::sched::CpuSet::count()).filter(|&cpu| allowed.is_set(cpu).unwrap()).collect::<Vec<_>>()
    };
    let await_count = |count| {
        eventually(|| Some(cpus_of("borrower")).filter(|cpus| cpus.len() == count).ok_or(format!("not {count}")))
    };
    let reserving = site.script("submit -c 1 --user nobody", &idle("reserving"));
    assert!(!await_count(offered - 1).contains(&cpus_of("reserving")[0]));
    assert_eq!(site.neap(&format!("exec {job} -- nproc")), (offered - 1).to_string());
    site.neap(&format!("cancel {reserving}"));
    await_count(offered);
}

#[test]
fn tasks_get_cores_near_their_gpus_and_share_none_even_after_a_restart() {
    let Some(mut site) = shared_site("confine = false") else { return };
    let allowed = nix::sched::sched_getaffinity(nix::unistd::getpid()).unwrap();
    let [first, second, ..] = (0..64).filter(|&cpu| allowed.is_set(cpu).unwrap()).collect::<Vec<_>>()[..] else {
        return not_run("needs two CPUs");
    };
    let tell = "grep Cpus_allowed_list /proc/$$/status | cut -f2 >> cpus; exec sleep 600";
    join_with_driver(&mut site, &format!("GPU-a cpu={second}\nGPU-b"));
    site.script("submit -g 1 -c 1 --user nobody", tell);
    assert_eq!(site.lines("cpus", 1), [second.to_string()]);
    site.kill("n1");
    join_with_driver(&mut site, &format!("GPU-a\nGPU-b cpu={second}"));
    site.script("submit -g 1 -c 1 --user nobody", tell);
    assert_ne!(site.lines("cpus", 2)[1].parse::<usize>().unwrap(), second, "CPU {first} is free");
}
