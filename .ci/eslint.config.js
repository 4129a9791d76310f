import js from "@eslint/js";
import globals from "globals";
import typescript from "typescript-eslint";

const cellGlobals = Object.fromEntries(["tools", "text"].map((name) => [name, "readonly"]));

export default [
  { ignores: ["target/"] },
  js.configs.recommended,
  // The engine's `Date` stands in for the built-in one.
  { rules: { "no-redeclare": ["error", { builtinGlobals: false }] } },
  { files: ["crates/engine/js/**"], languageOptions: { globals: { DOMException: "readonly" } } },
  { files: ["tests/**", ".ci/**/*.mjs", "packages/**/*.mjs"], languageOptions: { globals: globals.node } },
  { files: ["examples/*.js"], languageOptions: { globals: cellGlobals } },
  ...typescript.configs.recommended.map((config) => ({ ...config, files: ["{examples,packages}/**/*.ts"] })),
  { files: ["benches/load/jobs/*.js"], languageOptions: { globals: cellGlobals } },
  // Each of these scripts is run after `dice.js`, and uses its functions.
  { files: ["tests/fixtures/engine/*.js"], rules: { "no-undef": "off", "no-unused-vars": "off" } },
];
