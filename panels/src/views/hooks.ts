import { useEffect, useLayoutEffect, useRef, useState } from "preact/hooks";
import type { Size } from "../layout/layout";
import { THEMES, type Theme } from "../theme";

/** An element's latest size; null until it has one. A tracker's frame can be 0x0 when the page starts. */
export function useSize() {
  const ref = useRef<HTMLDivElement>(null);
  const [size, setSize] = useState<Size | null>(null);
  useLayoutEffect(() => {
    const element = ref.current as HTMLDivElement;
    const measure = () => {
      const { clientWidth: width, clientHeight: height } = element;
      if (width && height)
        setSize((old) => (old?.width === width && old.height === height ? old : { width, height }));
    };
    const observer = new ResizeObserver(measure);
    observer.observe(element);
    measure();
    return () => observer.disconnect();
  }, []);
  return [ref, size] as const;
}

/** Inside a frame, the colour scheme is the tracker's. */
export function useTheme(): Theme {
  const [query] = useState(() => matchMedia("(prefers-color-scheme: dark)"));
  const [dark, setDark] = useState(query.matches);
  useEffect(() => {
    query.onchange = () => setDark(query.matches);
  }, [query]);
  return dark ? THEMES.dark : THEMES.light;
}
