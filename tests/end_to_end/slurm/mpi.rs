//! MPI programs, under their own launchers and under `srun`.

use std::fs;

use super::{lab, sh, shell};
use crate::cluster::{Cluster, assert_fails, not_run};

const SUM: &str = include_str!("sum.c");
const FOUR_RANKS: &str = "0/4=6\n1/4=6\n2/4=6\n3/4=6";
/// The nodes are one host, so Open MPI's ranks must not share memory, and talk over loopback. MPICH's do share it, since
/// over TCP its version 4.0 can hang in `MPI_Finalize`.
const ON_ONE_HOST: &str = "export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_btl=tcp,self \
    OMPI_MCA_btl_tcp_if_include=lo OMPI_MCA_oob_tcp_if_include=lo OMPI_MCA_rtc=^hwloc PMIX_MCA_gds=hash UCX_TLS=self,sm";

/// A cluster with the program `./a.out`, or `None` if Debian's `package` is missing.
fn with_program(source: &str, compile: &str, package: &str) -> Option<Cluster> {
    let cluster = lab("nodes=2,gpus=0,cores=4");
    fs::write(cluster.path("a.c"), source).unwrap();
    let is_built = shell(&cluster, compile).output().unwrap().status.success();
    if !is_built {
        not_run(&format!("needs {package}"));
    }
    is_built.then_some(cluster)
}

fn in_job(cluster: &Cluster, command: &str) -> String {
    sh(cluster, &format!("{ON_ONE_HOST}; sbatch -QW -N2 -n4 -o out -e err --wrap '{command}' && sort out || cat err"))
}

#[test]
fn mpich_makes_one_world_under_mpirun_and_under_srun() {
    let Some(cluster) = with_program(SUM, "mpicc.mpich a.c", "mpich and libmpich-dev") else { return };
    for launcher in ["mpirun.mpich", "srun", "srun --mpi=pmi2 -m cyclic"] {
        assert_eq!(in_job(&cluster, &format!("{launcher} ./a.out")), FOUR_RANKS, "{launcher}");
    }
    assert_eq!(sh(&cluster, &format!("{ON_ONE_HOST}; srun ./a.out")), "0/1=0");
    let attempt = |command| shell(&cluster, &format!("{ON_ONE_HOST}; {command}")).output().unwrap();
    assert_fails(attempt("srun -n2 --mpi=none ./a.out"), 1, &["world of one", "--mpi=pmi2"]);
    // The other rank would wait for ever.
    assert_fails(attempt("srun -n2 ./a.out abort"), 7, &["MPI_Abort"]);
    assert_fails(attempt("srun -n2 ./a.out return"), 143, &["task 1: Exited with exit code 3", "rank 1 ended"]);
}

#[test]
fn open_mpi_makes_one_world_under_mpirun_and_is_refused_under_srun() {
    let Some(cluster) = with_program(SUM, "mpicc.openmpi a.c", "openmpi-bin and libopenmpi-dev") else { return };
    // By its whole path, it would find Slurm's own srun if that is installed. The last two try both launchers on any host.
    for launcher in [
        "/usr/bin/mpirun.openmpi",
        "env -u OMPI_MCA_plm mpirun.openmpi",
        "mpirun.openmpi --mca plm rsh --mca plm_rsh_agent \"$PWD/bin/srun --as-remote-shell\"",
    ] {
        assert_eq!(in_job(&cluster, &format!("{launcher} --bind-to none ./a.out")), FOUR_RANKS, "{launcher}");
    }
    let allocated = format!("{ON_ONE_HOST}; salloc -N2 -n4 /usr/bin/mpirun.openmpi --bind-to none ./a.out | sort");
    assert_eq!(sh(&cluster, &allocated), FOUR_RANKS);
    for flags in ["", "--mpi=pmix"] {
        let output = shell(&cluster, &format!("{ON_ONE_HOST}; srun -N2 {flags} sh -c ./a.out")).output().unwrap();
        assert_eq!(output.stdout, b"");
        assert_fails(output, 1, &["PMIx", "mpirun"]);
    }
}

#[test]
fn slurms_library_for_pmi2_is_served() {
    let Some(cluster) = with_program(include_str!("ring.c"), "cc a.c -lpmi2", "libpmi2-0-dev") else { return };
    assert_eq!(in_job(&cluster, "srun -n3 --mpi=pmi2 ./a.out"), "0/3=from-1\n1/3=from-2\n2/3=from-0");
}

#[test]
fn a_job_or_a_step_that_a_task_starts_is_not_led_to_that_tasks_world() {
    let cluster = lab("nodes=1,gpus=0,cores=4");
    let task = "[ $PMI_ID = 1 ] || exit 0; srun --overlap -n1 env >step; sbatch -QW -o job --wrap env";
    let script = format!("srun -n2 sh -c '{task}' && grep -c -e ^PMI -e ^SLURM_JOB_ID= step job");
    assert_eq!(sh(&cluster, &script), "step:1\njob:1");
}
