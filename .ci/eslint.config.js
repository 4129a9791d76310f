import js from "@eslint/js";
import globals from "globals";

const cellGlobals = Object.fromEntries(["tools", "text"].map((name) => [name, "readonly"]));

export default [
  { ignores: ["target/"] },
  js.configs.recommended,
  // The engine's `Date` stands in for the built-in one.
  { rules: { "no-redeclare": ["error", { builtinGlobals: false }] } },
  { files: ["src/engine/js/**"], languageOptions: { globals: { DOMException: "readonly" } } },
  { files: ["tests/**", ".ci/*.mjs"], languageOptions: { globals: globals.node } },
  { files: ["examples/*.js"], languageOptions: { globals: cellGlobals } },
];
