import { useEffect, useLayoutEffect, useMemo, useState } from "preact/hooks";
import { field, METRICS } from "../data/channels";
import type { Model } from "../data/model";
import { findBlocks } from "../layout/blocks";
import { layOut, type Size } from "../layout/layout";
import { openingDetail } from "../layout/opening";
import { FONT } from "../scene/text";
import { NARROW, openingState, type Panel, SHORT, type State } from "../state";
import { cssVariables, type Theme } from "../theme";
import { Drawers } from "./Drawers";
import { Header, type Models } from "./Header";
import { Heatmap } from "./Heatmap";
import { Help } from "./Help";
import { useSize, useTheme } from "./hooks";
import { Legend } from "./Legend";
import { SceneView } from "./SceneView";
import { onKey } from "./shortcuts";
import { Timeline } from "./Timeline";

/** Pixels of the frame that the header, the legend and the timeline take. */
const CHROME = { usual: 96, short: 46 };
const PLAY_MILLISECONDS = 8000;

export function App({ models, baseline }: { models: Model[]; baseline: Model | null }) {
  const [chosen, choose] = useState(0);
  const [ref, size] = useSize();
  const theme = useTheme();
  const shape = size && `${size.width < NARROW ? "narrow" : ""} ${size.height < SHORT ? "short" : ""}`;
  return (
    <div ref={ref} class={`app ${shape ?? ""}`} style={{ ...cssVariables(theme), fontFamily: FONT }}>
      {size && (
        <Viewer
          key={chosen}
          models={{ all: models, chosen, choose }}
          baseline={baseline}
          size={size}
          theme={theme}
        />
      )}
    </div>
  );
}

function Viewer({
  models,
  baseline,
  size,
  theme,
}: {
  models: Models;
  baseline: Model | null;
  size: Size;
  theme: Theme;
}) {
  const model = models.all[models.chosen];
  const panel = usePanel(model, baseline, size, theme);
  const { state } = panel;
  const [webgl, setWebgl] = useState(true);
  usePlayback(panel);
  useLayoutEffect(() => {
    document.onkeydown = (event) => onKey(panel, event);
  });

  const measured = state.frame >= 0;
  const heatmapOnly = !webgl || (measured && state.heatmap === "full");
  return (
    <>
      <Header panel={panel} models={models} />
      <main>
        <div class="stage">
          {measured && <Legend panel={panel} />}
          {model.nodes.length > 0 && <SceneView panel={panel} hidden={heatmapOnly} onWebgl={setWebgl} />}
          {!model.nodes.length && <p class="empty">The model appears here after its first training step.</p>}
          {!webgl && <p class="notice">The 3D scene needs WebGL, which is not available here.</p>}
          {measured && (heatmapOnly || state.heatmap === "docked") && (
            <Heatmap panel={panel} full={heatmapOnly} />
          )}
        </div>
        <Drawers panel={panel} />
      </main>
      {measured && <Timeline panel={panel} />}
      {state.help && <Help panel={panel} />}
    </>
  );
}

/** The state, and what is derived from it. Scrubbing changes `frame` alone, and so recomputes nothing. */
function usePanel(model: Model, baseline: Model | null, size: Size, theme: Theme): Panel {
  const [state, setState] = useState(() => openingState(model, baseline !== null && size.height >= 560));
  // Selecting a layer leaves the finding that was being shown.
  const set = (change: Partial<State>) =>
    setState((old) => ({ ...old, finding: "selected" in change ? null : old.finding, ...change }));

  const room = useMemo(
    () => ({
      width: size.width,
      height: Math.max(size.height - (size.height < SHORT ? CHROME.short : CHROME.usual), 40),
    }),
    [size],
  );
  const blocks = useMemo(() => findBlocks(model), [model]);
  const opening = useMemo(() => openingDetail(model, blocks, room), [model, blocks, room]);
  const detail = useMemo(() => {
    const collapsed = new Set(opening.collapsed);
    for (const [group, open] of state.opened) collapsed[open ? "delete" : "add"](group);
    return { collapsed, ops: state.ops ?? opening.ops, rolled: state.rolled ?? opening.rolled };
  }, [opening, state.opened, state.ops, state.rolled]);
  const layout = useMemo(() => layOut(model, blocks, detail, room), [model, blocks, detail, room]);
  const fields = useMemo(() => {
    const { up, down } = METRICS[state.metric];
    return { up: field(up, model, baseline), down: field(down, model, baseline) };
  }, [model, baseline, state.metric]);
  return { model, baseline, blocks, detail, layout, fields, theme, size, state, set };
}

function usePlayback({ model, state: { playing, frame }, set }: Panel): void {
  const frames = model.frames.steps.length;
  useEffect(() => {
    if (!playing) return;
    const next = () => set({ frame: Math.min(frame + 1, frames - 1), playing: frame + 2 < frames });
    const timer = setTimeout(next, Math.min(PLAY_MILLISECONDS / frames, 400));
    return () => clearTimeout(timer);
  }, [playing, frame, frames]);
}
