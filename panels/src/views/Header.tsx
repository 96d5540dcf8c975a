import { useState } from "preact/hooks";
import { worst } from "../data/findings";
import { clipped, count } from "../data/format";
import type { Model } from "../data/model";
import { explainFinding, openRight, type Panel } from "../state";
import { IconButton, Sign } from "./controls";
import { ACTIONS } from "./shortcuts";

export interface Models {
  all: Model[];
  chosen: number;
  choose(index: number): void;
}

export function Header({ panel, models }: { panel: Panel; models: Models }) {
  // In a narrow frame the verdict needs the whole line, and the tools fold away.
  const [unfolded, setUnfolded] = useState(false);
  return (
    <header>
      {models.all.length > 1 && (
        <select
          aria-label="Model"
          value={models.chosen}
          onChange={(event) => models.choose(Number(event.currentTarget.value))}
        >
          {models.all.map(({ name, nodes }, index) => (
            <option key={index} value={index}>
              {clipped(name || `${nodes.find(({ type }) => type)?.type ?? "model"} ${index + 1}`, 30)}
            </option>
          ))}
        </select>
      )}
      <Verdict panel={panel} />
      <Gaps panel={panel} />
      <Tools panel={panel} unfolded={unfolded} />
      <IconButton icon="more" title="Tools" pressed={unfolded} onClick={() => setUnfolded(!unfolded)} />
    </header>
  );
}

function Verdict({ panel }: { panel: Panel }) {
  const { model } = panel;
  const finding = worst(model);
  const last = model.trend.steps.at(-1) ?? model.frames.steps.at(-1);
  const show = () => (finding ? explainFinding(panel, finding) : openRight(panel, "findings"));
  return (
    <button type="button" class="verdict" title={finding?.message} onClick={show}>
      {last !== undefined && (
        <Sign
          severity={
            model.findings.some(({ severity }) => severity === "error")
              ? "error"
              : finding
                ? "warning"
                : "healthy"
          }
        />
      )}
      <strong>{model.verdict}</strong>
      <span class={finding ? "aside optional" : "aside"}>
        {last === undefined ? summary(model) : `as of step ${count(last)}`}
      </span>
    </button>
  );
}

function summary({ nodes }: Model): string {
  const root = nodes.find(({ kind }) => kind === "module");
  return root ? `${clipped(root.type, 30)} · ${count(root.totalParameters)} parameters` : "";
}

/** Faults of the recorder itself are named on the first screen, since the verdict cannot cover them. */
function Gaps({ panel }: { panel: Panel }) {
  const gaps = panel.model.notes.filter((note) => note.fault).length;
  if (!gaps) return null;
  return (
    <button
      type="button"
      class="chip"
      title="Parts of this run were not recorded"
      onClick={() => openRight(panel, "findings")}
    >
      {gaps} {gaps > 1 ? "gaps" : "gap"}
    </button>
  );
}

function Tools({ panel, unfolded }: { panel: Panel; unfolded: boolean }) {
  const { model, state } = panel;
  const tool = (name: keyof typeof ACTIONS, title: string, pressed?: boolean, badge = 0) => (
    <IconButton icon={name} title={title} pressed={pressed} onClick={() => ACTIONS[name](panel)}>
      {badge > 0 && <span>{badge}</span>}
    </IconButton>
  );
  return (
    <nav class={unfolded ? "unfolded" : ""}>
      {tool("findings", "Findings", state.right === "findings", model.findingCount)}
      {tool("tree", "Search the module tree", state.left === "tree")}
      {tool("table", "Table of layers", state.left === "table")}
      {state.frame >= 0 && tool("heatmap", "Heatmap of layers by step", state.heatmap !== "off")}
      {tool("flat", "2D view from above", state.flat)}
      {tool("reset", "Reset the view")}
      {tool("options", "Options and legend", state.right === "options")}
      {tool("help", "Help", state.help)}
    </nav>
  );
}
