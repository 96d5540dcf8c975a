import { useLayoutEffect, useRef } from "preact/hooks";
import { findingsAbout, isActive } from "../data/findings";
import { clipped, count, shape, words } from "../data/format";
import { fullName, outputKey, typeOf } from "../data/model";
import { clamp } from "../data/scale";
import type { Panel } from "../state";
import { SIDES } from "../theme";
import { Facts, Sign } from "./controls";
import { Statistics } from "./Statistics";

export interface Hover {
  id: number;
  /** Null for the current one. */
  frame: number | null;
  x: number;
  y: number;
}

export function Tooltip({ panel, hover }: { panel: Panel; hover: Hover }) {
  const { model, size } = panel;
  const { id, x, y } = hover;
  const frame = hover.frame ?? panel.state.frame;
  const node = model.nodes[id];
  const finding = findingsAbout(model, id).find((each) => isActive(model, each, frame));
  const roomy = size.height >= 280;
  const ref = useRef<HTMLDivElement>(null);
  useLayoutEffect(() => {
    const { offsetWidth: width, offsetHeight: height, style } = ref.current as HTMLDivElement;
    style.left = `${Math.max(x + 16 + width > size.width ? x - 16 - width : x + 16, 0)}px`;
    style.top = `${clamp(y - 20, 0, Math.max(size.height - height, 0))}px`;
  });
  return (
    <div ref={ref} class="tooltip" role="tooltip">
      <strong>{clipped(fullName(node), 80)}</strong>
      <p class="aside">
        {[
          clipped(typeOf(node), 40),
          node.outputs[0] && shape(node.outputs[0].shape),
          !node.ran && "never ran",
        ]
          .filter(Boolean)
          .join(" · ")}
      </p>
      {finding && (
        <p>
          <Sign severity={finding.severity} /> {words(finding.kind)} from step {count(finding.step)}
        </p>
      )}
      {frame >= 0 && <Facts facts={barValues(panel, id, frame, roomy)} />}
      {roomy && node.ran && node.kind !== "op" && node.kind !== "output" && (
        <Statistics
          model={model}
          frame={frame}
          tensors={(["activation", "gradient"] as const).map((kind) => [kind, outputKey(model, id, kind)])}
        />
      )}
    </div>
  );
}

/** What the bars show, and their ghosts, unless the table below says just the same. */
function barValues({ fields, state }: Panel, id: number, frame: number, table: boolean): [string, string][] {
  return SIDES.map((side) => {
    const { channel, values, baseline } = fields[side];
    const [value, ghost] = [
      values[id][frame],
      state.ghostFrame === null ? baseline?.[id][frame] : values[id][state.ghostFrame],
    ];
    if (Number.isNaN(value) || (table && state.metric === 0 && ghost === undefined))
      return [channel.title, ""];
    return [
      channel.title,
      channel.format(value) + (ghost === undefined ? "" : ` against ${channel.format(ghost)}`),
    ];
  });
}
