/** What Python hands to the viewer. This file mirrors torchspace_track/panel/wire.py. */

export const VERSION = 1;

export type Kind = "input" | "activation" | "gradient" | "weight" | "weight_grad" | "update";
export type Key = [name: string, kind: Kind, call: number, output: number];
export type Severity = "info" | "warning" | "error";

export interface Tensor {
  shape: number[];
  dtype: string;
  bytes: number;
  requires_grad: boolean;
}

/** Nodes refer to each other by position, with -1 for none. A parent precedes its children. */
export interface Node {
  kind: "input" | "output" | "module" | "op";
  name: string;
  type: string;
  call: number;
  ran: boolean;
  parent: number;
  repeatOf: number;
  series: number;
  inputs: Tensor[];
  outputs: Tensor[];
  parameters: [name: string, shape: number[]][];
  totalParameters: number;
  aliases: string[];
  attributes: [name: string, value: string][];
  ops: string[];
  source: string;
}

export interface Finding {
  id: number;
  kind: string;
  severity: Severity;
  name: string;
  step: number;
  last_step: number;
  affected: string[];
  message: string;
  evidence: [name: string, value: string][];
  hint: string;
  cause: number | null;
  resolved: boolean;
}

export interface Note {
  subject: string;
  reason: string;
  step: number;
  last_step: number;
  fault: boolean;
}

/** Each column holds `planes` bytes for every key and step, stored by plane, then key, then step. */
export interface PackedSheet {
  steps: number[];
  columns: Record<string, { offset: number; width: number; planes: number }>;
}

export interface Run<Sheet> {
  name: string;
  verdict: string;
  nodes: Node[];
  edges: [source: number, target: number][];
  reduced: string;
  findings: Finding[];
  findingCount: number;
  notes: Note[];
  overhead: number | null;
  /** Whether sampled steps were left out. */
  thinned: boolean;
  keys: Key[];
  /** What the bars need, on the steps of the timeline. */
  frames: Sheet;
  /** The other statistics, on some of those steps. */
  details: Sheet;
  /** The model-wide check of every step, thinned. It has a single key. */
  trend: Sheet;
}

export interface Payload<Sheet> {
  version: number;
  runs: Run<Sheet>[];
  baseline: Run<Sheet> | null;
}
