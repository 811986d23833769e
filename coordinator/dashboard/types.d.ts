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
  exit: { code: number | null; message: string | null } | null;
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

export interface NodeTile {
  name: string;
  state: string;
  simulated: boolean;
  gpus: { is: string; job?: number; idle?: boolean }[];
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
}

/** A page, or a part of one. It is refreshed every second while it is shown. */
export interface View {
  element: HTMLElement;
  refresh(): Promise<void>;
}
