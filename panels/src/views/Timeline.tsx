/** The slider gives each kept step the same width, like the heatmap, however far apart the steps are. */

import { useMemo } from "preact/hooks";
import { frameOf } from "../data/findings";
import { count, words } from "../data/format";
import type { Model } from "../data/model";
import { clamp, isMagnitude } from "../data/scale";
import { goToFrame, type Panel, showFinding, togglePlaying } from "../state";
import { IconButton, Sign } from "./controls";
import { ACTIONS } from "./shortcuts";

export function Timeline({ panel }: { panel: Panel }) {
  const { model, state } = panel;
  const { steps } = model.frames;
  const last = steps.length - 1;
  const place = (frame: number) => `${(last ? frame / last : 1) * 100}%`;
  const trend = useMemo(() => gradientNormPath(model), [model]);
  // One mark for each step, that of its most important finding.
  const onsets = useMemo(() => {
    const shown = model.findings.filter(({ severity }) => severity !== "info").toReversed();
    return [...new Map(shown.map((finding) => [frameOf(model, finding), finding]))];
  }, [model]);
  return (
    <footer>
      <IconButton
        icon={state.playing ? "pause" : "play"}
        title={state.playing ? "Pause" : "Play the run"}
        onClick={() => togglePlaying(panel)}
      />
      <output style={{ minWidth: `${count(steps[last]).length + 4.5}ch` }}>
        step <b>{count(steps[state.frame])}</b>
      </output>
      <div class="track">
        <svg
          viewBox="0 0 1000 100"
          preserveAspectRatio="none"
          role="img"
          aria-label="The model's gradient norm"
        >
          <path d={trend} />
        </svg>
        {model.notes.map(({ fault, step, last_step }, index) => {
          const [from, to] = [step, last_step].map((end) => model.frames.nearest(end));
          return (
            fault && (
              <i key={index} class="gap" style={{ left: place(from), width: last ? place(to - from) : 0 }} />
            )
          );
        })}
        {state.ghostFrame !== null && <i class="ghost" style={{ left: place(state.ghostFrame) }} />}
        <input
          type="range"
          aria-label="Step"
          aria-valuetext={`step ${steps[state.frame]}`}
          title="The curve is the model's gradient norm"
          max={last}
          value={state.frame}
          onInput={(event) => goToFrame(panel, event.currentTarget.valueAsNumber)}
        />
        {onsets.map(([frame, finding]) => (
          <button
            key={frame}
            type="button"
            class="onset"
            style={{ left: place(frame) }}
            aria-label={`${words(finding.kind)} at step ${count(finding.step)}`}
            title={`${words(finding.kind)} at step ${count(finding.step)}`}
            onClick={() => showFinding(panel, finding)}
          >
            <Sign severity={finding.severity} />
          </button>
        ))}
      </div>
      <span class="aside">{count(steps[last])}</span>
      <IconButton
        icon="ghost"
        title="Keep this step as a ghost"
        pressed={state.ghostFrame !== null}
        onClick={() => ACTIONS.ghost(panel)}
      />
      <IconButton
        icon="replay"
        title="Replay the forward and backward pass"
        pressed={state.replaying}
        onClick={() => ACTIONS.replay(panel)}
      />
    </footer>
  );
}

function gradientNormPath({ frames: { steps }, trend }: Model): string {
  const points = trend.steps
    .map((step, at) => [step, trend.value("grad_norm", 0, at)])
    .filter(([step, norm]) => isMagnitude(norm) && step <= steps[steps.length - 1]);
  if (steps.length < 2) return "";
  const levels = points.map(([, norm]) => Math.log10(norm));
  const [low, high] = [Math.min(...levels), Math.max(...levels)];
  const path = points.map(([step], at) => {
    const before = clamp(
      steps.findLastIndex((held) => held <= step),
      0,
      steps.length - 2,
    );
    const frame = before + clamp((step - steps[before]) / (steps[before + 1] - steps[before]));
    const y = 50 - ((levels[at] - (low + high) / 2) / Math.max(high - low, 1)) * 90;
    return `${at ? "L" : "M"}${((frame / (steps.length - 1)) * 1000).toFixed(1)} ${y.toFixed(1)}`;
  });
  return path.join("");
}
