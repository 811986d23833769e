//! The scripts' commands for faults and topology.

use neap_scheduler::view;
use neap_spec::hardware::{Fault, Gpu};

use super::{Options, Player};

impl Player {
    pub fn act_on_hardware(&mut self, verb: &str, node: &str, options: &mut Options) {
        let fault = Some(Fault { reason: "XID 48".to_owned(), at: self.world.now });
        let hardware = &mut self.node(node).hardware;
        let gpus = hardware.gpus.as_mut().unwrap();
        match verb {
            "break" => gpus[options.number("gpu").unwrap() as usize].fault = fault,
            "reboot" => gpus.iter_mut().for_each(|gpu| gpu.fault = None),
            "alarm" => hardware.alarm = fault.map(|fault| Fault { reason: "sick".to_owned(), ..fault }),
            _ => {
                let group: Vec<usize> =
                    options.take("gpus").unwrap().split(',').map(|at| at.parse().unwrap()).collect();
                let (distance, count) = (options.number("distance").unwrap() as u8, gpus.len());
                for &one in &group {
                    gpus[one].distances.resize(count, Gpu::FARTHEST);
                    group.iter().for_each(|&other| gpus[one].distances[other] = distance);
                }
            }
        }
    }

    /// Lists the GPU indices of each of the job's running tasks.
    pub fn gpus_of(&self, job: &str) -> String {
        let tasks = view::job_detail(self.world.scheduler.state(), self.jobs[job]).tasks;
        let running = tasks.iter().filter(|task| task.exit.is_none());
        running.map(|task| format!("{:?}", task.gpus)).collect::<Vec<_>>().join(" ")
    }
}
