/** Layers down, steps across. It shares the scene's tiles, step and selection. */

import { useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";
import { frameOf } from "../data/findings";
import { clipped, count } from "../data/format";
import { heat, RATIO_TICKS, standout } from "../data/heat";
import { fullName } from "../data/model";
import { clamp } from "../data/scale";
import { tileOf } from "../layout/layout";
import { marks } from "../scene/marks";
import { placeLabels } from "../scene/placement";
import { goToFrame, type Panel } from "../state";
import { ramp, rgb, SIDES, type Side } from "../theme";
import { IconButton, Sign } from "./controls";
import { useSize } from "./hooks";
import { Ramp } from "./Legend";
import { type Hover, Tooltip } from "./Tooltip";

export function Heatmap({ panel, full }: { panel: Panel; full: boolean }) {
  const { model, layout, fields, state, set } = panel;
  const [ref, size] = useSize();
  const [hover, setHover] = useState<Hover | null>(null);
  const ids = useMemo(() => {
    const measured = (id: number) =>
      SIDES.some((side) => fields[side].values[id].some((value) => value >= 0));
    return [...layout.tiles.keys()].filter(measured);
  }, [layout, fields]);
  const onsets = useMemo(
    () =>
      marks(panel)
        .map(({ finding, culprit }) => ({ finding, row: ids.indexOf(culprit?.id ?? -1) }))
        .filter(({ row }) => row >= 0),
    [ids],
  );
  const { steps } = model.frames;
  const selected = state.selected < 0 ? -1 : ids.indexOf(tileOf(model, layout, state.selected)?.id ?? -1);
  const across = (frames: number) => `${(frames / steps.length) * 100}%`;
  const down = (rows: number) => `${(rows / ids.length) * 100}%`;

  const cellAt = (event: MouseEvent) => {
    const box = (event.currentTarget as HTMLElement).getBoundingClientRect();
    const index = (share: number, length: number) => clamp(Math.floor(share * length), 0, length - 1);
    const id = ids[index((event.clientY - box.top) / box.height, ids.length)];
    return {
      id,
      frame: index((event.clientX - box.left) / box.width, steps.length),
      x: event.clientX,
      y: event.clientY,
    };
  };
  const onPointer = (event: PointerEvent) => {
    if (!ids.length) return;
    const cell = cellAt(event);
    setHover(cell);
    if (event.buttons !== 1) return;
    goToFrame(panel, cell.frame);
    set({ selected: cell.id });
  };

  const height = size?.height ?? 0;
  const named = [...onsets.map(({ row }) => row), ...(selected < 0 ? [] : [selected]), ...ids.keys()];
  const names = placeLabels(
    named.map((row) => ({
      row,
      width: 1,
      height: 14,
      spots: [{ x: 0, y: clamp(((row + 0.5) / ids.length) * height - 7, 0, height - 14) }],
    })),
    { width: 1, height },
  );
  const prefix = sharedPrefix(ids.map((id) => model.nodes[id].name));
  return (
    <section class={`heatmap ${full ? "full" : ""}`} aria-label="Heatmap of layers by step">
      <div class="corner">
        {(!full || state.heatmap === "full") && (
          <IconButton
            icon="enlarge"
            title="Enlarge the heatmap"
            pressed={full}
            onClick={() => set({ heatmap: full ? "docked" : "full" })}
          />
        )}
      </div>
      <div class="names" ref={ref}>
        {names.map(({ row, y }) => (
          <span
            key={row}
            style={{ top: `${y}px` }}
            class={
              row === selected ? "selected" : onsets.find((onset) => onset.row === row)?.finding.severity
            }
          >
            {clipped(fullName(model.nodes[ids[row]]).replace(prefix, ""), panel.size.width < 700 ? 15 : 23)}
          </span>
        ))}
      </div>
      {SIDES.filter((side) => state[side]).map((side) => (
        <figure key={side}>
          <Caption panel={panel} side={side} />
          <div
            class="cells"
            onPointerDown={onPointer}
            onPointerMove={onPointer}
            onPointerLeave={() => setHover(null)}
          >
            <Cells panel={panel} side={side} ids={ids} height={height} />
            {selected >= 0 && <i class="row" style={{ top: down(selected), height: down(1) }} />}
            <i class="now" style={{ left: across(state.frame), width: across(1) }} />
            {onsets.toReversed().map(({ finding, row }) => (
              <span
                key={finding.id}
                class="onset"
                style={{ left: across(frameOf(model, finding) + 0.5), top: down(row + 0.5) }}
              >
                <Sign severity={finding.severity} />
              </span>
            ))}
          </div>
          <div class="axis">
            {[...new Set([0, steps.length >> 1, steps.length - 1])].map((frame) => (
              <span key={frame}>{count(steps[frame])}</span>
            ))}
          </div>
        </figure>
      ))}
      {hover && <Tooltip panel={panel} hover={hover} />}
    </section>
  );
}

function isRatio({ baseline, state }: Panel): boolean {
  return baseline !== null || state.ghostFrame !== null;
}

function colours(panel: Panel, side: Side) {
  const { theme } = panel;
  return ramp(isRatio(panel) ? theme.ramps.ratio : theme.ramps[side]);
}

function Caption({ panel, side }: { panel: Panel; side: Side }) {
  const { channel, scale } = panel.fields[side];
  const ratio = isRatio(panel);

  return (
    <figcaption>
      <b class={side}>
        {channel.title}
        {ratio && (panel.state.ghostFrame === null ? " ÷ baseline" : " ÷ ghost")}
      </b>
      <Ramp ticks={ratio ? RATIO_TICKS : scale.ticks} colour={colours(panel, side)} />
    </figcaption>
  );
}

/** One pixel for each cell, which the style sheet stretches. */
function Cells({ panel, side, ids, height }: { panel: Panel; side: Side; ids: number[]; height: number }) {
  const { model, fields, theme, state } = panel;
  const canvas = useRef<HTMLCanvasElement>(null);
  const [frames, lines] = [model.frames.steps.length, Math.min(ids.length, height)];
  useLayoutEffect(() => {
    if (!lines) return;
    const image = new ImageData(frames, lines);
    const colour = colours(panel, side);
    for (let frame = 0; frame < frames; frame++) {
      const heats = ids.map((id) => heat(fields[side], id, frame, state.ghostFrame));
      const sorted = Float64Array.from(heats.filter(Number.isFinite)).sort();
      for (let line = 0; line < lines; line++) {
        const [from, to] = [line, line + 1].map((edge) => Math.floor((edge * ids.length) / lines));
        const shown = standout(heats.slice(from, to), sorted[sorted.length >> 1] ?? 0);
        if (Number.isNaN(shown)) continue;
        const parts = [...(shown === Infinity ? rgb(theme.ink) : colour(shown)), 1];
        image.data.set(
          parts.map((part) => part * 255),
          (line * frames + frame) * 4,
        );
      }
    }
    canvas.current?.getContext("2d")?.putImageData(image, 0, 0);
  }, [fields, side, ids, lines, theme, state.ghostFrame]);
  return <canvas ref={canvas} width={frames} height={lines || 1} />;
}

/** "transformer." in front of most names tells the reader nothing. */
function sharedPrefix(names: string[]): string {
  const middle = `${names[names.length >> 1]?.split(".")[0]}.`;
  const sharing = names.filter((name) => name.startsWith(middle) && !/^\d/.test(name.slice(middle.length)));
  return sharing.length > names.length * 0.8 ? middle : "";
}
