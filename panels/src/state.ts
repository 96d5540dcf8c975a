/** Everything that the reader can change, and what the views derive from it. */

import type { Field } from "./data/channels";
import { culprit, frameOf, worst } from "./data/findings";
import { ancestors, isGroup, type Model } from "./data/model";
import type { Finding } from "./data/wire";
import type { Layout, Size } from "./layout/layout";
import { twins } from "./layout/opening";
import type { Detail } from "./layout/visible";
import type { Side, Theme } from "./theme";

/** Below this width a drawer covers the scene, and below this height the panel shows little else than it. */
export const NARROW = 560;
export const SHORT = 220;

export interface State {
  /** A position among the steps of the timeline. */
  frame: number;
  ghostFrame: number | null;
  playing: boolean;
  replaying: boolean;
  metric: number;
  /** A node, or -1. */
  selected: number;
  /** The id of the finding that was last shown. */
  finding: number | null;
  query: string;
  /** The groups that the reader has opened (true) or closed. The others follow the size of the frame. */
  opened: ReadonlyMap<number, boolean>;
  /** Null leaves the choice to `openingDetail`. */
  ops: boolean | null;
  rolled: boolean | null;
  up: boolean;
  down: boolean;
  tensors: boolean;
  labels: boolean;
  flat: boolean;
  barHeight: number;
  heatmap: "off" | "docked" | "full";
  left: "tree" | "table" | null;
  right: "findings" | "inspector" | "options" | null;
  help: boolean;
  /** Each new object sends the camera to a node, or home for -1. */
  flight: { to: number };
}

/** What every view is handed. */
export interface Panel {
  model: Model;
  baseline: Model | null;
  blocks: Map<number, string>;
  detail: Detail;
  layout: Layout;
  fields: Record<Side, Field>;
  theme: Theme;
  size: Size;
  state: State;
  set(change: Partial<State>): void;
}

export function openingState(model: Model, comparing: boolean): State {
  // What follows a NaN, or a trouble that has passed, says nothing about it: open where it began.
  const finding = worst(model);
  const onset =
    model.findings.find(({ kind, resolved }) => kind === "nonfinite" && !resolved) ??
    (finding?.resolved ? finding : undefined);
  return {
    frame: onset ? frameOf(model, onset) : model.frames.steps.length - 1,
    ghostFrame: null,
    playing: false,
    replaying: false,
    metric: 0,
    selected: -1,
    finding: null,
    query: "",
    opened: new Map(),
    ops: null,
    rolled: null,
    up: true,
    down: true,
    tensors: false,
    labels: true,
    flat: false,
    barHeight: 1,
    heatmap: comparing ? "docked" : "off",
    left: null,
    right: null,
    help: false,
    flight: { to: -1 },
  };
}

export function goToFrame({ model, set }: Panel, frame: number): void {
  set({ frame: Math.min(Math.max(frame, 0), model.frames.steps.length - 1), playing: false });
}

export function togglePlaying({ model, state, set }: Panel): void {
  const rewind = !state.playing && state.frame === model.frames.steps.length - 1;
  set({
    playing: !state.playing && state.frame >= 0,
    frame: rewind ? Math.min(state.frame, 0) : state.frame,
  });
}

/** Selects a node, opens the groups that hide it, and sends the camera there. */
export function flyTo(panel: Panel, id: number): void {
  const { model, detail, set } = panel;
  const hiding = ancestors(model, id).filter((group) => detail.collapsed.has(group));
  if (hiding.length) setOpen(panel, hiding, true);
  set({ selected: id, flight: { to: id } });
}

export function showFinding(panel: Panel, finding: Finding): void {
  const id = culprit(panel.model, finding);
  goToFrame(panel, frameOf(panel.model, finding));
  if (id >= 0) flyTo(panel, id);
  else panel.set({ selected: -1, flight: { to: -1 } });
  panel.set({ finding: finding.id });
}

/** Opens or closes a group. On a layer, it closes the group around it. */
export function toggleGroup(panel: Panel, id: number): void {
  const { model, detail, set } = panel;
  const group = isGroup(model, id) ? id : model.nodes[id].parent;
  if (group < 0) return;
  setOpen(panel, [group], detail.collapsed.has(group));
  set({ selected: group });
}

export function setOpen({ model, blocks, state, set }: Panel, groups: number[], open: boolean): void {
  const opened = new Map(state.opened);
  for (const group of groups) for (const twin of twins(model, blocks, group)) opened.set(twin, open);
  set({ opened });
}

export function setAllOpen({ model, set }: Panel, open: boolean): void {
  const groups = [...model.nodes.keys()].filter((id) => isGroup(model, id));
  set({ opened: new Map(groups.map((id) => [id, open || model.nodes[id].parent < 0])), flight: { to: -1 } });
}

/** Below this width, one drawer makes way for the other. */
const TWO_DRAWERS = 1100;

export function openLeft({ state, size, set }: Panel, left: State["left"]): void {
  set({ left, right: left && size.width < TWO_DRAWERS ? null : state.right });
}

export function openRight({ state, size, set }: Panel, right: State["right"]): void {
  set({ right, left: right && size.width < TWO_DRAWERS ? null : state.left });
}

/** Shows a finding, and its text as well if the frame has room for both. */
export function explainFinding(panel: Panel, finding: Finding): void {
  showFinding(panel, finding);
  if (panel.size.width >= NARROW) openRight(panel, "findings");
}
