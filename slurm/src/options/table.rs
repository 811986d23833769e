//! Every option of `sbatch`, `salloc` and `srun`, and what neap does with it.

use super::Command;
use crate::getopt::Flag;

#[derive(Clone, Copy)]
pub enum Effect {
    /// The command reads it, or it asks for what neap does anyway.
    Honoured,
    /// It changes nothing here, for this reason.
    Noted(&'static str),
    /// It would change what runs. The text gives the reason and the remedy.
    Refused(&'static str),
}

/// Options that the same commands have, and that have the same effect.
struct Group(&'static [Command], Effect, &'static [Flag]);

const ALL: &[Command] = &[Command::Sbatch, Command::Salloc, Command::Srun];
const SBATCH: &[Command] = &[Command::Sbatch];
const SALLOC: &[Command] = &[Command::Salloc];
const SRUN: &[Command] = &[Command::Srun];
const NOT_SBATCH: &[Command] = &[Command::Salloc, Command::Srun];
const NOT_SALLOC: &[Command] = &[Command::Sbatch, Command::Srun];
const NOT_SRUN: &[Command] = &[Command::Sbatch, Command::Salloc];

pub fn rows(command: Command) -> impl Iterator<Item = (Flag, Effect)> {
    let groups = GROUPS.iter().filter(move |group| group.0.contains(&command));
    groups.flat_map(|&Group(_, effect, flags)| flags.iter().map(move |&flag| (flag, effect)))
}

use Effect::{Honoured, Noted, Refused};

const fn switch(name: &'static str) -> Flag {
    Flag::switch(name)
}

const fn value(name: &'static str) -> Flag {
    Flag::value(name)
}

const fn optional(name: &'static str) -> Flag {
    Flag::optional(name)
}

#[rustfmt::skip]
const GROUPS: &[Group] = &[
    Group(ALL, Honoured, &[
        value("job-name").short('J').help("The job's name"),
        value("comment").help("A note to keep with the job"),
        value("mail-type").help("Send mail at BEGIN, END, FAIL, REQUEUE or ALL"),
        value("mail-user").help("Send it to this address"),
        value("account").short('A').help("The bank to charge"),
        value("partition").short('p').help("The queue"),
        value("time").short('t').help("The time limit: minutes, H:M:S or D-H:M:S"),
        value("nodes").short('N').help("The number of nodes, or MIN-MAX"),
        value("ntasks").short('n').help("The number of tasks"),
        value("ntasks-per-node").aliases(&["tasks-per-node"]).help("Tasks on each node"),
        value("ntasks-per-gpu").aliases(&["ntasks-per-tres"]).help("Tasks for each GPU"),
        value("cpus-per-task").short('c').help("Cores for each task"),
        value("cpus-per-gpu").help("Cores for each GPU"),
        value("mincpus").help("The fewest cores on each node"),
        value("gres").help("GPUs on each node: gpu:2 or gpu:a100:2"),
        value("gpus").short('G').help("GPUs in all: 8 or a100:8"),
        value("gpus-per-node").help("GPUs on each node"),
        value("gpus-per-task").help("GPUs for each task"),
        value("tres-per-task").help("Cores and GPUs for each task: cpu=4,gres/gpu=1"),
        value("mem").help("Memory on each node, or 0 for all of it"),
        value("mem-per-cpu").help("Memory for each core"),
        value("mem-per-gpu").help("Memory for each GPU"),
        optional("exclusive").help("Take whole nodes"),
        switch("overcommit").short('O').help("Let a node's tasks share their cores"),
        value("constraint").short('C').help("The labels that the nodes must have"),
        value("nodelist").short('w').help("Nodes that must be among the job's"),
        value("nodefile").short('F').help("The same, from a file"),
        value("exclude").short('x').help("Nodes to avoid"),
        value("dependency").short('d').help("Wait for other jobs: afterok:7, singleton"),
        value("begin").short('b').help("Start no sooner than this: 16:00, now+1hour"),
        switch("hold").short('H').help("Wait for `scontrol release`"),
        optional("nice").help("Give up this much priority"),
        value("signal").help("Warn before the time limit: USR1@90"),
        value("chdir").short('D').aliases(&["workdir"]).help("The working directory"),
        value("distribution").short('m').help("How tasks are spread over the nodes"),
        value("gpu-bind").help("Which GPUs each task sees"),
        value("uid").help("Submit as this user; for administrators"),
        switch("quiet").short('Q').help("Print only errors"),
        switch("verbose").short('v'),
        switch("use-min-nodes"),
    ]),
    Group(NOT_SALLOC, Honoured, &[
        value("output").short('o').help("The file for standard output"),
        value("error").short('e').help("The file for standard error"),
        value("input").short('i').help("The file for standard input"),
        value("open-mode").help("append or truncate"),
        value("export").help("The variables to pass on: ALL, NONE, NAME, NAME=VALUE"),
        switch("test-only").help("Check the request, and submit nothing"),
        value("container-image").help("Run in this image: nvcr.io#nvidia/pytorch:25.01-py3"),
        value("container-mounts").help("Folders to show in the image: SRC:DST[:ro],..."),
        value("container-workdir").help("The folder of the image to start in"),
        value("container-env").help("Variables of yours that win over the image's"),
        switch("container-mount-home"),
        switch("container-writable"),
        switch("no-container-remap-root"),
        switch("no-container-entrypoint"),
    ]),
    Group(NOT_SBATCH, Honoured, &[optional("immediate").short('I').help("Give up unless it starts in so many seconds")]),
    Group(NOT_SRUN, Honoured, &[value("wait-all-nodes")]),
    Group(SBATCH, Honoured, &[
        value("array").short('a').help("A job for each index: 0-15, 1,4,9 or 0-99%8"),
        value("wrap").help("Run this line of shell instead of a script"),
        switch("parsable").help("Print only the job's id"),
        switch("wait").short('W').help("Wait for the job to end, and exit as it did"),
        optional("requeue").help("Run it again if its node is lost"),
        switch("no-requeue").help("Never run it again, even after a preemption or a fault"),
        value("export-file").help("Take the variables from this file"),
        optional("get-user-env").help("Add the variables of a login on the node"),
        value("kill-on-invalid-dep"),
        switch("ignore-pbs").help("Take #PBS and #BSUB lines for comments"),
    ]),
    Group(SALLOC, Honoured, &[
        switch("no-shell").help("Leave the allocation running, and exit"),
        optional("kill-command").short('K').help("Send the command this signal when the allocation ends"),
        switch("bell").help("Ring the terminal's bell once the nodes are ready"),
        switch("no-bell"),
    ]),
    Group(SRUN, Honoured, &[
        value("jobid").help("Start the step in this job"),
        switch("label").short('l').help("Start each line with its task's number"),
        optional("kill-on-bad-exit").short('K').help("End the step if a task fails"),
        value("wait").short('W').help("End the step this many seconds after its first task"),
        switch("overlap").help("Share cores and GPUs with other steps"),
        switch("exact").help("Take only the cores that the step asks for"),
        switch("whole"),
        optional("pty").help("Run the first task on a terminal"),
        switch("unbuffered").short('u').help("Pass output on without waiting for whole lines"),
        value("mpi").help("How MPI ranks find each other"),
        switch("multi-prog").help("The command is a file with a program for each task"),
        value("relative").short('r').help("Start at this node of the job"),
        switch("preserve-env").short('E'),
        switch("disable-status").short('X'),
        switch("quit-on-interrupt"),
        switch("external-launcher"),
    ]),

    Group(NOT_SALLOC, Noted("a job sees its home in an image; set PYTHONNOUSERSITE=1 to keep its packages out"), &[switch("no-container-mount-home")]),
    Group(NOT_SALLOC, Noted("what a job writes in an image is thrown away"), &[switch("container-readonly")]),
    Group(ALL, Noted("a reservation's users get its nodes without asking"), &[value("reservation")]),
    Group(ALL, Noted("neap does not store it"), &[value("wckey"), value("extra"), value("mcs-label")]),
    Group(ALL, Noted("the bank and the queue set a job's priority and limits"), &[value("qos").short('q'), value("priority")]),
    Group(ALL, Noted("neap counts cores, and not sockets or threads"), &[
        value("hint"), value("threads-per-core"), value("cores-per-socket"), value("sockets-per-node"),
        value("extra-node-info").short('B'), value("ntasks-per-core"), value("ntasks-per-socket"),
        value("core-spec").short('S'), value("thread-spec"),
    ]),
    Group(ALL, Noted("neap chooses the cores and memory near a job's GPUs"), &[value("gres-flags"), value("mem-bind").aliases(&["mem_bind"])]),
    Group(SRUN, Noted("tasks may use all of the job's cores on their node"), &[value("cpu-bind").aliases(&["cpu_bind"]), value("accel-bind")]),
    Group(ALL, Noted("neap knows no network topology; ask for labels with --constraint"), &[
        switch("contiguous"), value("switches"), value("network"), switch("spread-job"), value("segment"),
        switch("spread-segments"), switch("consolidate-segments"),
    ]),
    Group(ALL, Noted("neap has no optional labels; to require them, use --constraint"), &[value("prefer")]),
    Group(ALL, Noted("jobs share nodes, and never cores or GPUs"), &[switch("oversubscribe").short('s').aliases(&["share"])]),
    Group(ALL, Noted("the job gets its whole --time"), &[value("time-min")]),
    Group(ALL, Noted("neap does not count scratch space"), &[value("tmp")]),
    Group(ALL, Noted("neap leaves clocks and power as they are"), &[value("cpu-freq"), value("gpu-freq"), value("power"), value("delay-boot")]),
    Group(ALL, Noted("neap takes its own samples, which `neap show` prints"), &[value("acctg-freq"), value("profile")]),
    Group(ALL, Noted("there is one cluster"), &[value("clusters").short('M').aliases(&["cluster"]), value("cluster-constraint")]),
    Group(ALL, Noted("it tunes a part of Slurm that neap does not have"), &[
        switch("stepmgr"), optional("oom-kill-step"), value("mem-update"),
    ]),
    Group(NOT_SALLOC, Noted("a job has its node's resource limits, and a step also those that its script raised"), &[optional("propagate")]),
    Group(SRUN, Noted("it tunes a part of Slurm that neap does not have"), &[
        value("msg-timeout"), value("slurmd-debug"), value("threads").short('T'), value("treewidth"), optional("compress"),
    ]),

    Group(ALL, Refused("neap runs images, and not bundles; use --container-image"), &[
        value("container"), value("container-id"), value("runtime"),
    ]),
    Group(SALLOC, Refused("give it to each srun"), &[value("container-image"), value("container-mounts"), value("container-workdir")]),
    Group(ALL, Refused("nothing that is written in an image is kept; give --container-image each time, and write to a mount"), &[
        value("container-name"), value("container-save"),
    ]),
    Group(NOT_SALLOC, Refused("a job is its own user in an image; remove it, and install what needs root when the image is built"), &[
        switch("container-remap-root"),
    ]),
    Group(NOT_SALLOC, Refused("a command runs in place of the entry point; put the entry point before the command"), &[
        switch("container-entrypoint"),
    ]),
    Group(ALL, Refused("neap counts only GPUs, cores and memory; remove it"), &[
        value("licenses").short('L'), value("resources"), optional("resv-ports"),
    ]),
    Group(ALL, Refused("neap has no burst buffers; copy the files in the job"), &[value("bb"), value("bbf")]),
    Group(ALL, Refused("a waiting job has no deadline; remove it, and end the job with scancel if need be"), &[value("deadline")]),
    Group(ALL, Refused("neap does not count sockets; use --gpus-per-node"), &[value("gpus-per-socket")]),
    Group(ALL, Refused("use --gpu-bind"), &[value("tres-bind")]),
    Group(ALL, Refused("a job has its user's groups; start the command with `sg`"), &[value("gid")]),
    Group(ALL, Refused("neap does not reboot nodes; remove it"), &[switch("reboot")]),
    Group(ALL, Refused("a job ends when one of its nodes is lost; remove it, and consider --requeue"), &[optional("no-kill").short('k')]),
    Group(NOT_SBATCH, Refused("neap does not forward X11; remove it"), &[optional("x11")]),
    Group(SBATCH, Refused("a job's nodes are all alike; use --constraint"), &[value("batch")]),
    Group(SRUN, Refused("neap has no heterogeneous jobs; start a step for each part"), &[value("het-group").aliases(&["pack-group"])]),
    Group(SRUN, Refused("neap copies no files; put the program where every node can read it"), &[
        optional("bcast"), value("bcast-exclude"), optional("send-libs"),
    ]),
    Group(SRUN, Refused("call the program from a script of your own"), &[
        value("prolog"), value("epilog"), value("task-prolog"), value("task-epilog"),
    ]),
    Group(SRUN, Refused("every step needs a job; remove it"), &[switch("no-allocate").short('Z')]),
    Group(SRUN, Refused("srun always waits for its tasks, and only for them; use the shell's & and wait"), &[
        switch("async"), switch("wait-for-children"),
    ]),
    Group(SRUN, Refused("srun passes every signal on; ignore it in the task"), &[value("ignore-signals")]),
];

/// Values with which an option that is noted or refused asks for what neap does anyway.
pub const HARMLESS: [(&str, &[&str]); 7] = [
    ("cpu-bind", &["none", "no", "q", "quiet"]),
    ("mem-bind", &["none", "no"]),
    ("propagate", &["none"]),
    ("no-kill", &["off", "no"]),
    ("reservation", &[""]),
    ("licenses", &[""]),
    ("send-libs", &["no", "n"]),
];

/// Options that say the same thing in different ways, so that a job has only one of each group.
pub const RIVALS: [&[&str]; 4] = [
    &["mem", "mem-per-cpu", "mem-per-gpu"],
    &["cpus-per-task", "cpus-per-gpu"],
    &["nodelist", "nodefile"],
    &["requeue", "no-requeue"],
];
