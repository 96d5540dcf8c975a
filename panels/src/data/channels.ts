/** What a bar can show. A value is NaN if it was not measured, and Infinity if the tensor is non-finite. */

import { duration, number, percent } from "./format";
import { isGroup, type Model, outputKey, subtree } from "./model";
import { logScale, type Scale, SHARES } from "./scale";
import type { Kind } from "./wire";

/** Finds a node of `model` in `source`, which is the same run or its baseline, and reads it by frame. */
type Reader = (model: Model, id: number, source: Model) => (frame: number) => number;

export interface Channel {
  title: string;
  read: Reader;
  format(value: number): string;
  scale?: Scale;
}

function magnitude(source: Model, column: string, key: number, frame: number): number {
  const { frames } = source;
  const broken = frames.value("nan", key, frame) + frames.value("inf", key, frame) > 0;
  return broken ? Number.POSITIVE_INFINITY : frames.value(column, key, frame);
}

function ofOutput(kind: "activation" | "gradient", column: string): Reader {
  return (model, id, source) => {
    const key = outputKey(model, id, kind, source);
    return (frame) => magnitude(source, column, key, frame);
  };
}

/** The RMS over all the parameters in and below a module. */
function ofParameters(kind: Kind): Reader {
  return (model, id, source) => {
    const shapes = new Map(subtree(model, id).flatMap((inner) => model.nodes[inner].parameters));
    const parts = [...shapes].map(([name, shape]) => [
      source.key(name, kind),
      shape.reduce((a, b) => a * b, 1),
    ]);
    return (frame) => {
      let [norm, elements] = [0, 0];
      for (const [key, size] of parts) {
        const rms = magnitude(source, "rms", key, frame);
        if (Number.isNaN(rms)) continue;
        norm = Math.hypot(norm, rms * Math.sqrt(size));
        elements += size;
      }
      return norm / Math.sqrt(elements);
    };
  };
}

const updateRatio: Reader = (...node) => {
  const [update, weight] = [ofParameters("update")(...node), ofParameters("weight")(...node)];
  return (frame) => {
    const size = weight(frame);
    // Weights that start at zero have no ratio, and are not broken either.
    return size === Number.POSITIVE_INFINITY ? size : update(frame) / (size || Number.NaN);
  };
};

/** A container that is never called itself takes as long as its members together. */
const forwardTime: Reader = (model, id, source) => {
  const { kind, name, call } = model.nodes[id];
  const key = kind === "module" ? source.key(name, "activation", call) : -1;
  if (key >= 0 || !isGroup(model, id)) return (frame) => source.frames.value("seconds", key, frame);
  const members = model.children[id].map((child) => forwardTime(model, child, source));
  return (frame) => members.reduce((sum, read) => sum + (read(frame) || 0), 0) || Number.NaN;
};

export const CHANNELS = {
  activation: { title: "activation", read: ofOutput("activation", "rms"), format: number },
  gradient: { title: "gradient", read: ofOutput("gradient", "rms"), format: number },
  activationMax: { title: "max |activation|", read: ofOutput("activation", "peak"), format: number },
  gradientMax: { title: "max |gradient|", read: ofOutput("gradient", "peak"), format: number },
  dead: { title: "dead units", read: ofOutput("activation", "dead_frac"), format: percent, scale: SHARES },
  weight: { title: "weight", read: ofParameters("weight"), format: number },
  weightGrad: { title: "weight gradient", read: ofParameters("weight_grad"), format: number },
  update: { title: "update ÷ weight", read: updateRatio, format: number },
  time: { title: "forward seconds", read: forwardTime, format: duration },
} satisfies Record<string, Channel>;

/** The choices of what the bars show: one channel upwards, and one downwards. */
export const METRICS: { title: string; up: Channel; down: Channel }[] = [
  { title: "RMS", up: CHANNELS.activation, down: CHANNELS.gradient },
  { title: "Max", up: CHANNELS.activationMax, down: CHANNELS.gradientMax },
  { title: "Dead share", up: CHANNELS.dead, down: CHANNELS.gradient },
  { title: "Weight gradient", up: CHANNELS.weight, down: CHANNELS.weightGrad },
  { title: "Update ratio", up: CHANNELS.update, down: CHANNELS.weightGrad },
  { title: "Time", up: CHANNELS.time, down: CHANNELS.gradient },
];

/** One channel of a whole run, by node and then frame. */
export interface Field {
  channel: Channel;
  values: Float64Array[];
  /** The baseline's values, at its steps nearest to this run's frames. */
  baseline: Float64Array[] | null;
  scale: Scale;
}

export function curve(channel: Channel, model: Model, id: number, source = model): Float64Array {
  const read = channel.read(model, id, source);
  const values = new Float64Array(source.frames.steps.length);
  for (let frame = 0; frame < values.length; frame++) values[frame] = read(frame);
  return values;
}

export function field(channel: Channel, model: Model, other: Model | null): Field {
  const absent = new Float64Array(model.frames.steps.length).fill(Number.NaN);
  const all = (read: (id: number) => Float64Array) =>
    model.nodes.map((node, id) => (node.kind === "op" ? absent : read(id)));
  const values = all((id) => curve(channel, model, id));
  let baseline = null;
  if (other) {
    const frames = alignedFrames(model, other);
    baseline = all((id) => Float64Array.from(frames, channel.read(model, id, other)));
  }
  return { channel, values, baseline, scale: channel.scale ?? logScale([...values, ...(baseline ?? [])]) };
}

/** For each frame, the baseline's nearest one; -1 where the baseline had not begun, or had ended. */
export function alignedFrames(model: Model, baseline: Model): number[] {
  const { steps } = baseline.trend;
  const covered = (step: number) => step >= steps[0] && step <= steps[steps.length - 1];
  return model.frames.steps.map((step) => (covered(step) ? baseline.frames.nearest(step) : -1));
}
