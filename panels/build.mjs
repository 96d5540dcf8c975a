// Builds ../torchspace_track/panel/bundle.html. With --check, fails if the committed one differs.
import { createHash } from "node:crypto";
import { readdirSync, readFileSync, writeFileSync } from "node:fs";
import { build } from "esbuild";

const BUNDLE = "../torchspace_track/panel/bundle.html";
const BUNDLED_PACKAGES = ["three", "preact", "@dagrejs/dagre", "@dagrejs/graphlib"];

const read = (path) => readFileSync(path, "utf8").replaceAll("\r\n", "\n");
const sha256 = (text, encoding) => createHash("sha256").update(text).digest(encoding);

/** tests/panel/test_bundle.py computes the same, to find a stale bundle without Node. */
function sourceHash() {
  const sources = readdirSync("src", { recursive: true })
    .filter((path) => /\.(tsx?|css|html)$/.test(path))
    .map((path) => `src/${path.replaceAll("\\", "/")}`);
  const paths = [...sources, "build.mjs", "package-lock.json", "tsconfig.json"].sort();
  return sha256(paths.map((path) => `${path}\n${read(path)}`).join(""), "hex");
}

async function minified(entry) {
  const options = { bundle: true, minify: true, write: false, legalComments: "none", target: "es2022" };
  return (await build({ entryPoints: [entry], ...options })).outputFiles[0].text.trim();
}

const script = await minified("src/main.tsx");
const notices = BUNDLED_PACKAGES.map((name) => `${name}\n\n${read(`node_modules/${name}/LICENSE`)}`);
const parts = {
  SOURCE_HASH: sourceHash(),
  NOTICES: notices.join("\n").replaceAll("\u00a9", "(c)"),
  STYLE: await minified("src/style.css"),
  SCRIPT: script,
  SCRIPT_HASH: sha256(script, "base64"),
};
// The other placeholders are for Python to fill.
const html = read("src/page.html").replace(/%([A-Z_]+)%/g, (placeholder, name) => parts[name] ?? placeholder);

if (!process.argv.includes("--check")) {
  writeFileSync(BUNDLE, html);
} else if (read(BUNDLE) !== html) {
  console.error(`${BUNDLE} is stale: run "npm run build" in panels/ and commit it.`);
  process.exit(1);
}
