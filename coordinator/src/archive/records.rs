//! How a finished job is stored in the archive. These types are a stored format, so the API's views can change freely.
//!
//! A field may be added if it has a default. To rename one in a view, keep its stored name with `#[serde(rename)]`.

use neap_protocol::api::{
    ArrayView, CurvePoint, Efficiency, HistoryEntry, JobDetail, JobView, ReplicaView, RequestView, RolloutView,
    ServingView, SizeView, StepView, TaskState, TaskView, WholeNode,
};
use neap_spec::amount::Amount;
use neap_spec::array::Element;
use neap_spec::exit::Exit;
use neap_spec::ids::{JobId, NodeName, TaskId};
use neap_spec::job::{Dependency, JobKind};
use neap_spec::notify::Occasion;
use neap_spec::program::RunOn;
use neap_spec::request::Totals;
use neap_spec::states::{EndReason, JobState, Milestone, RolloutState, Tier};
use neap_spec::text::OsText;
use serde::{Deserialize, Serialize};

/// A stored type, and the view of the API that it is made from and shown as.
pub trait Record {
    type View;

    fn from_view(view: Self::View) -> Self;
    fn into_view(self) -> Self::View;
}

/// Defines records and their conversions. `copied` fields have the view's type, `nested` ones are records themselves,
/// and `implied` ones are not stored, since they are the same for every finished job.
///
/// A field that is added to a view does not compile until it is put in one of the three.
macro_rules! records {
    ($($name:ident for $view:ident {
        copied { $($(#[$copied_meta:meta])* $copied:ident: $copied_type:ty),* $(,)? }
        $(nested { $($(#[$nested_meta:meta])* $nested:ident: $nested_type:ty),* $(,)? })?
        $(implied { $($implied:ident: $value:expr),* $(,)? })?
    })*) => {$(
        #[derive(Clone, Serialize, Deserialize)]
        pub struct $name {
            $($(#[$copied_meta])* pub $copied: $copied_type,)*
            $($($(#[$nested_meta])* pub $nested: $nested_type,)*)?
        }

        impl Record for $name {
            type View = $view;

            fn from_view(view: $view) -> Self {
                Self { $($copied: view.$copied,)* $($($nested: Record::from_view(view.$nested),)*)? }
            }

            fn into_view(self) -> $view {
                $view { $($copied: self.$copied,)* $($($nested: self.$nested.into_view(),)*)? $($($implied: $value,)*)? }
            }
        }
    )*};
}

records! {
    JobRecord for JobDetail {
        copied {
            command: Option<Vec<OsText>>, directory: Option<OsText>, output: Option<OsText>,
            error: Option<OsText>, unsuccessful: Option<String>, image: Option<String>, image_digest: Option<String>,
        }
        nested {
            #[serde(flatten)] job: SummaryRecord,
            tasks: Vec<TaskRecord>,
            #[serde(default)] steps: Vec<StepRecord>,
            history: Vec<HistoryRecord>,
            #[serde(default)] sizes: Vec<SizeRecord>,
            efficiency: Option<EfficiencyRecord>,
        }
        implied { trial_command: None, gpu_use: Vec::new(), may_control: false }
    }
    SummaryRecord for JobView {
        copied {
            id: JobId, name: String, kind: JobKind, user: String, bank: String, element: Option<Element>,
            state: JobState, attempt: u32, exit_code: Option<i32>, message: Option<String>, revision: u64,
            submitted_at: String, started_at: Option<String>, finished_at: Option<String>,
            exit_signal: Option<i32>, end_reason: Option<EndReason>, cancelled_by: Option<String>,
        }
        nested { request: RequestRecord, serving: Option<Box<ServingRecord>>, array: Option<Box<ArrayRecord>> }
        // The nodes are filled in from the tasks.
        implied {
            holds: Vec::new(), gpus: Amount(0), replicas: 0, endpoint: None, deadline: None, idle: None,
            nodes: Vec::new(),
        }
    }
    RequestRecord for RequestView {
        copied {
            gpus: u32, cores: u32, memory_bytes: u64, gpu_model: Option<String>, constraint: Vec<String>,
            nodes: Option<u32>, min_replicas: Option<u32>, max_replicas: Option<u32>,
            queue: Option<String>, nice: u32, preemptible: bool, after: Vec<Dependency>,
            time: Option<String>, grace: String, signal: Option<String>, requeue: bool, retries: u32,
            #[serde(default)] exclusive: bool, #[serde(default)] singleton: bool,
            #[serde(default)] on_nodes: Vec<NodeName>, #[serde(default)] exclude_nodes: Vec<NodeName>,
            begin: Option<String>, #[serde(default)] requeue_at_limit: bool, #[serde(default)] run_once: bool,
            processes: Option<u32>, cores_per_process: Option<u32>, #[serde(default)] totals: Totals,
            comment: Option<String>, run_on: Option<RunOn>, #[serde(default)] notify: Vec<Occasion>,
            gpu_memory_bytes: Option<u64>, mig: Option<String>, gpu_fraction: Option<Amount>,
        }
    }
    ArrayRecord for ArrayView {
        copied { indices: String, size: u32, succeeded: u32, failed: u32, cancelled: u32 }
        implied { waiting: 0, running: 0, paused: 0 }
    }
    ServingRecord for ServingView {
        copied {
            version: u32, wanted_replicas: u32, target_concurrency: Option<u32>, cooldown: String,
            ready: Option<String>, startup_limit: String, unready_limit: String, drain: String, max_wait: String,
            public: bool, #[serde(default)] expose: Vec<String>, #[serde(default)] spread: bool,
            #[serde(default)] share: Vec<String>, #[serde(default)] caller_limit: Vec<String>,
            #[serde(default)] no_hand_over: bool,
        }
        nested { rollout: Option<RolloutRecord> }
        implied { ready_replicas: 0, can_continue: None }
    }
    RolloutRecord for RolloutView {
        copied { version: u32, state: RolloutState, message: Option<String> }
        implied { outdated: 0 }
    }
    TaskRecord for TaskView {
        copied {
            id: TaskId, index: u32, attempt: u32, tier: Tier, exit: Option<Exit>,
            node: NodeName, simulated: bool, address: String, port: Option<u16>, gpus: Vec<u32>,
            whole_node: Option<WholeNode>,
        }
        nested { replica: Option<ReplicaRecord> }
        implied { state: TaskState::Ended }
    }
    StepRecord for StepView {
        copied {
            id: u32, name: String, attempt: u32, nodes: Vec<NodeName>, processes: u32, cores: u32, gpus: u32,
            started_at: String, finished_at: Option<String>, exit_code: Option<i32>, signal: Option<i32>,
        }
    }
    ReplicaRecord for ReplicaView {
        copied { version: u32, last_error: Option<String>, #[serde(default)] rank: Option<u32> }
        implied { state: None, requests: 0 }
    }
    HistoryRecord for HistoryEntry {
        copied { at: String, event: Milestone, detail: Option<String> }
    }
    EfficiencyRecord for Efficiency {
        copied {
            gpu_utilisation: Option<f64>, busy_gpu_seconds: f64, idle_gpu_seconds: f64,
            peak_gpu_memory_bytes: Option<u64>, peak_memory_bytes: Option<u64>,
            core_seconds: Option<f64>, held_core_seconds: Option<f64>, advice: Vec<String>,
        }
        nested { curve: Vec<PointRecord> }
    }
    PointRecord for CurvePoint {
        copied {
            at_ms: u64, seconds: u64, gpu_utilisation: Option<f64>, gpu_memory_bytes: Option<u64>,
            memory_bytes: Option<u64>, core_utilisation: Option<f64>,
        }
    }
    SizeRecord for SizeView {
        copied { at_ms: u64, min: u32, max: u32, replicas: u32 }
    }
}

impl<R: Record> Record for Option<R> {
    type View = Option<R::View>;

    fn from_view(view: Self::View) -> Self {
        view.map(R::from_view)
    }

    fn into_view(self) -> Self::View {
        self.map(R::into_view)
    }
}

impl<R: Record> Record for Vec<R> {
    type View = Vec<R::View>;

    fn from_view(view: Self::View) -> Self {
        view.into_iter().map(R::from_view).collect()
    }

    fn into_view(self) -> Self::View {
        self.into_iter().map(R::into_view).collect()
    }
}

impl<R: Record> Record for Box<R> {
    type View = Box<R::View>;

    fn from_view(view: Self::View) -> Self {
        Box::new(R::from_view(*view))
    }

    fn into_view(self) -> Self::View {
        Box::new((*self).into_view())
    }
}
