import js from "@eslint/js";

const cellGlobals = Object.fromEntries(["tools", "text"].map((name) => [name, "readonly"]));

export default [
  { ignores: ["target/"] },
  js.configs.recommended,
  // The engine's `Date` stands in for the built-in one.
  { rules: { "no-redeclare": ["error", { builtinGlobals: false }] } },
  { files: ["examples/*.js"], languageOptions: { globals: cellGlobals } },
];
