/** Maps values to shares of a full bar. A scale covers the whole run, so that scrubbing never moves it. */

export interface Scale {
  /** From 0 to 1. */
  share(value: number): number;
  ticks: { share: number; text: string }[];
}

export const SHARES: Scale = {
  share: (value) => clamp(value),
  ticks: [0, 0.5, 1].map((share) => ({ share, text: `${share * 100}%` })),
};

/** From one whole power of ten to another, around every positive finite value. */
export function logScale(series: Iterable<ArrayLike<number>>, leastDecades = 2): Scale {
  let [least, most] = [Number.POSITIVE_INFINITY, 0];
  for (const values of series) {
    for (let i = 0; i < values.length; i++) {
      if (!isMagnitude(values[i])) continue;
      least = Math.min(least, values[i]);
      most = Math.max(most, values[i]);
    }
  }
  const high = most ? Math.ceil(Math.log10(most)) : 1;
  const low = Math.min(Math.floor(Math.log10(least)), high - leastDecades);
  const decades = high - low;
  return {
    share: (value) => clamp((Math.log10(value) - low) / decades),
    ticks: Array.from({ length: decades + 1 }, (_, i) => ({ share: i / decades, text: powerOfTen(low + i) })),
  };
}

/** Whether a log scale has a place for it. */
export function isMagnitude(value: number): boolean {
  return value > 0 && value < Number.POSITIVE_INFINITY;
}

export function clamp(value: number, low = 0, high = 1): number {
  return Math.min(Math.max(value, low), high);
}

function powerOfTen(exponent: number): string {
  return exponent >= -1 && exponent <= 2 ? String(10 ** exponent) : `1e${exponent}`;
}
