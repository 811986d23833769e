// The parts of the API's JSON that the page reads. /openapi.json has the whole.

export type Text = string | number[];

export interface Job {
  id: number;
  name: string;
  kind: "training" | "inference";
  user: string;
  bank: string;
  state: string;
  holds: string[];
  gpus: number;
  replicas: number;
  attempt: number;
  exit_code: number | null;
  endpoint: string | null;
  message: string | null;
  started_at: string | null;
  finished_at: string | null;
  request: {
    gpus: number;
    cores: number;
    nodes: number | null;
    time: string | null;
    preemptible: boolean;
    gpu_fraction?: number;
    min_replicas: number | null;
    max_replicas: number | null;
  };
  serving?: { ready_replicas: number };
  array?: { indices: string } & Record<"running" | "waiting" | "paused" | "succeeded" | "failed" | "cancelled", number>;
  element?: { array: number; index: number };
  idle?: Idle;
}

export interface Idle {
  since: string;
  stage: "idle" | "warned" | "demoted";
  demote_at: string | null;
}

export interface CurvePoint {
  seconds: number;
  gpu_utilisation: number | null;
  gpu_memory_bytes: number | null;
  memory_bytes: number | null;
  core_utilisation: number | null;
}

export interface Efficiency {
  gpu_utilisation: number | null;
  busy_gpu_seconds: number;
  idle_gpu_seconds: number;
  peak_gpu_memory_bytes: number | null;
  peak_memory_bytes: number | null;
  core_seconds: number | null;
  held_core_seconds: number | null;
  curve: CurvePoint[];
  advice: string[];
}

export interface Task {
  id: number;
  index: number;
  attempt: number;
  tier: string;
  state: string;
  node: string;
  simulated: boolean;
  gpus: number[];
  exit: { cause: string; code: number | null; message: string | null; out_of_memory?: boolean } | null;
}

export interface Size {
  at_ms: number;
  min: number;
  max: number;
  replicas: number;
}

export interface JobDetail extends Job {
  command: Text[] | null;
  directory: Text | null;
  may_control: boolean;
  tasks: Task[];
  history: { at: string; event: string; detail: string | null }[];
  sizes?: Size[];
  unsuccessful?: string;
  efficiency?: Efficiency;
  gpu_use?: {
    node: string;
    index: number;
    utilisation: number;
    mean_utilisation: number;
    idle_seconds: number | null;
  }[];
}

export interface Explanation {
  reasons: { code: string; message: string; remedy: string | null }[];
}

export interface Status {
  user: string;
  administrator: boolean;
  token: string | null;
  leading: boolean;
}

export interface GpuTile {
  is: string;
  job?: number;
  idle?: boolean;
  state?: string;
  reason?: string;
  drained?: boolean;
}

export interface NodeTile {
  name: string;
  state: string;
  simulated: boolean;
  gpus: GpuTile[];
  drained?: boolean;
  drain_reason?: string;
  note?: string;
  silent_seconds?: number;
  reservation?: string;
}

export interface Overview {
  nodes: NodeTile[];
  jobs: Record<string, number>;
}

export interface Usage {
  used: number;
  limit: number | null;
}

export interface Limits {
  associations: {
    user: string;
    bank: string;
    limits: Record<string, Usage>;
    queues: Record<string, Record<string, Usage>>;
    max_gpus_by_model: Record<string, Usage>;
  }[];
  banks: { name: string; parent: string | null; gpu_quota: Usage; gpu_quota_by_model: Record<string, Usage> }[];
  budgets: {
    bank: string;
    user: string | null;
    gpu_hours: number;
    used_gpu_hours: number;
    spent: boolean;
    renews_at: string | null;
  }[];
}

export interface UsageRecord {
  date: string;
  user: string;
  bank: string;
  guaranteed_gpu_hours: number;
  preemptible_gpu_hours: number;
  surplus_gpu_hours: number;
  busy_gpu_hours: number;
  idle_gpu_hours: number;
  busy_surplus_gpu_hours: number;
}

export interface Reservation {
  name: string;
  nodes: string[];
  from: string;
  until: string;
  users: string[];
  banks: string[];
  maintenance: boolean;
  reason: string | null;
  active: boolean;
  in_the_way: number[];
}

/** A page, or a part of one. It is refreshed every second while it is shown. */
export interface View {
  /** Only for a whole page. */
  title?: string;
  element: HTMLElement;
  refresh(): Promise<void>;
}
