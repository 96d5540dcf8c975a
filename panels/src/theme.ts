/**
 * Green is forward and purple is backward, a pair that colour-blind readers can tell apart. Amber and red
 * are for findings alone, and always come with a shape of their own.
 */

import type { Node } from "./data/wire";

export type Rgb = [number, number, number];
export type Side = "up" | "down";
export const SIDES: Side[] = ["up", "down"];

const LIGHT = {
  page: "#ffffff",
  raised: "#f5f7fa",
  line: "#dde3ea",
  flow: "#a3afbf",
  muted: "#5f6c7d",
  ink: "#17202c",
  accent: "#1f6fd6",
  warning: "#d97f00",
  error: "#d3261a",
  ghost: "#aab3bf",
  up: "#12a07e",
  down: "#7c5ddb",
  ramps: {
    up: ["#eef9f2", "#55c9a4", "#00614f"],
    down: ["#f6f2fe", "#a48cf0", "#40219e"],
    ratio: ["#1560c4", "#f0f2f5", "#a81c7d"],
  },
};
export type Theme = typeof LIGHT;

const DARK: Theme = {
  page: "#11171c",
  raised: "#1a222a",
  line: "#2a3540",
  flow: "#4b5a6b",
  muted: "#93a1b2",
  ink: "#e6ebf1",
  accent: "#6cb2ff",
  warning: "#ffb62e",
  error: "#ff6152",
  ghost: "#667382",
  up: "#3fd0a4",
  down: "#a78bfa",
  ramps: {
    up: ["#13332f", "#24b08c", "#a2fbd6"],
    down: ["#262248", "#8468e4", "#dfd0ff"],
    ratio: ["#58b0ff", "#1f2730", "#ffb3e4"],
  },
};
export const THEMES = { light: LIGHT, dark: DARK };

/** The first pattern that matches a layer's type gives its tile's colour. */
export const FAMILIES: [title: string, pattern: RegExp, colour: string][] = [
  ["normalisation", /norm/i, "#8fd3e8"],
  ["attention, recurrent", /attention|attn|lstm|gru|rnn/i, "#d68cc0"],
  ["convolution", /Conv(Transpose)?\dd/, "#2f62c9"],
  ["linear, embedding", /linear|embed|^conv1d$/i, "#5c9ff0"],
  ["activation", /elu|silu|glu|tanh|sigmoid|soft|swish|mish|activation/i, "#c5cfdc"],
  ["other", /(?:)/, "#76828f"],
];

export function familyColour(node: Node): string {
  return (FAMILIES.find(([, pattern]) => pattern.test(node.type)) ?? FAMILIES[0])[2];
}

export function rgb(hex: string): Rgb {
  const value = Number.parseInt(hex.slice(1), 16);
  return [(value >> 16) / 255, ((value >> 8) & 255) / 255, (value & 255) / 255];
}

export function mix(from: Rgb, to: Rgb, share: number): Rgb {
  const blend = (i: number) => from[i] + (to[i] - from[i]) * share;
  return [blend(0), blend(1), blend(2)];
}

/** A colour for each share from 0 to 1, through three stops. */
export function ramp(stops: string[]): (share: number) => Rgb {
  const [low, middle, high] = stops.map(rgb);
  return (share) => (share < 0.5 ? mix(low, middle, share * 2) : mix(middle, high, share * 2 - 1));
}

export function css(colour: Rgb): string {
  return `rgb(${colour.map((part) => Math.round(part * 255)).join()})`;
}

export function cssVariables({ ramps: _, ...colours }: Theme): Record<string, string> {
  return Object.fromEntries(Object.entries(colours).map(([name, colour]) => [`--${name}`, colour]));
}
