/** The cells of the layer-by-step heatmap. */

import type { Field } from "./channels";
import { clamp, isMagnitude } from "./scale";

/** A ratio heatmap saturates at this factor, either way. */
const MAX_RATIO = 10;
export const RATIO_TICKS = [
  { share: 0, text: `÷${MAX_RATIO}` },
  { share: 1, text: `×${MAX_RATIO}` },
];

/** From 0 to 1; NaN if not measured; Infinity if non-finite. A ratio of one is 0.5. */
export function heat(
  { values, baseline, scale }: Field,
  id: number,
  frame: number,
  ghostFrame: number | null,
): number {
  const value = values[id][frame];
  const other = ghostFrame === null ? baseline?.[id][frame] : values[id][ghostFrame];
  if (Number.isNaN(value) || value === Infinity) return value;
  if (other === undefined) return scale.share(value);
  if (Number.isNaN(other)) return other;
  if (!isMagnitude(value) && value === other) return 0.5;
  return clamp(0.5 + Math.log(value / other) / Math.log(MAX_RATIO) / 2);
}

/** Where several layers share a line of pixels, the one furthest from the usual shows. */
export function standout(heats: number[], usual: number): number {
  return heats.reduce((best, each) =>
    Number.isNaN(best) || Math.abs(each - usual) > Math.abs(best - usual) ? each : best,
  );
}
