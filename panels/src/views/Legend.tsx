import { METRICS } from "../data/channels";
import { count } from "../data/format";
import type { Scale } from "../data/scale";
import { barShade } from "../scene/bars";
import type { Panel } from "../state";
import { css, type Rgb, ramp, SIDES } from "../theme";

export function Legend({ panel }: { panel: Panel }) {
  const { model, baseline, layout, fields, theme, state } = panel;
  const ghost =
    state.ghostFrame === null
      ? baseline && "baseline"
      : `step ${count(model.frames.steps[state.ghostFrame])}`;
  const drawn = (special: number) =>
    SIDES.some((side) => {
      const { values, channel } = fields[side];
      return (
        state[side] &&
        !(special === 0 && channel.scale) &&
        [...layout.tiles.keys()].some((id) => values[id][state.frame] === special)
      );
    });
  return (
    <div class="legend">
      <MetricChoice panel={panel} />
      {SIDES.filter((side) => state[side]).map((side) => {
        const { channel, scale } = fields[side];
        const colour = (share: number) => ramp(theme.ramps[side])(barShade(share));
        return (
          <span key={side} class="entry">
            <b class={side}>
              {side === "up" ? "↑" : "↓"} {channel.title}
            </b>
            <Ramp ticks={scale.ticks} colour={colour} />
          </span>
        );
      })}
      {drawn(Infinity) && <span>♦ NaN or Inf</span>}
      {drawn(0) && <span>○ all zero</span>}
      {ghost && (
        <span class="entry">
          <i class="swatch" style={{ background: theme.ghost }} />
          {ghost}
        </span>
      )}
    </div>
  );
}

export function MetricChoice({ panel: { state, set } }: { panel: Panel }) {
  return (
    <select
      aria-label="What the bars show"
      value={state.metric}
      onChange={(event) => set({ metric: Number(event.currentTarget.value) })}
    >
      {METRICS.map(({ title }, index) => (
        <option key={title} value={index}>
          {title}
        </option>
      ))}
    </select>
  );
}

/** The colours from the first tick to the last. */
export function Ramp({ ticks, colour }: { ticks: Scale["ticks"]; colour(share: number): Rgb }) {
  const [from, to] = [ticks[0], ticks[ticks.length - 1]];
  const stops = [0, 0.25, 0.5, 0.75, 1].map((part) =>
    css(colour(from.share + part * (to.share - from.share))),
  );
  return (
    <span class="ramp">
      {from.text}
      <i style={{ background: `linear-gradient(90deg,${stops.join()})` }} />
      {to.text}
    </span>
  );
}
