// `YAML`.

import { faithfulJson } from "../printing.js";
import { textOf } from "./text.js";

const { parseYaml, writeYaml } = import.meta.host;

/** @param {unknown} text */
const parseAll = (text) => parseYaml(textOf(text, "YAML.parse"));

/** @param {unknown} text */
function parse(text) {
  const documents = parseAll(text);
  if (documents.length > 1) throw new SyntaxError(`YAML.parse: the text has ${documents.length} documents. YAML.parseAll returns them all`);
  return documents[0] ?? null;
}

/** @param {unknown} value */
const stringify = (value) => writeYaml(faithfulJson(value, true) ?? "null");

export const YAML = { parse, parseAll, stringify };
