// `URL` and `URLSearchParams`.

const { parseUrl, changeUrl, parseQuery, formatQuery } = import.meta.host;

const INSPECT = Symbol.for("nodejs.util.inspect.custom");
const PARTS = ["href", "origin", "protocol", "username", "password", "host", "hostname", "port", "pathname", "search", "hash"];
const [HREF, SEARCH] = [PARTS.indexOf("href"), PARTS.indexOf("search")];

/** @param {unknown} value */
const toText = (value) => `${value}`.toWellFormed();

/**
 * Gives a URL's parameters its query, and tells them how to report a change.
 * @type {(parameters: URLSearchParams, search: string, onChange: () => void) => void}
 */
let attach;

export class URLSearchParams {
  /** @type {[string, string][]} */
  #pairs;
  #onChange = () => {};

  static {
    attach = (parameters, search, onChange) => {
      parameters.#pairs = parseQuery(search.slice(1));
      parameters.#onChange = onChange;
    };
  }

  /** @param {any} init */
  constructor(init = "") {
    if (Object(init) !== init) {
      this.#pairs = parseQuery(`${init ?? ""}`.replace(/^\?/, ""));
      return;
    }
    this.#pairs = Array.from(Symbol.iterator in init ? init : Object.entries(init), (pair) => {
      const items = Object(pair) === pair ? Array.from(/** @type {Iterable<unknown>} */ (pair), toText) : [];
      if (items.length !== 2) throw new TypeError("Each query pair must be an iterable [name, value] tuple");
      return /** @type {[string, string]} */ (items);
    });
  }

  get size() {
    return this.#pairs.length;
  }

  /**
   * @param {unknown} name
   * @param {unknown} [value]
   * @returns {(pair: [string, string]) => boolean}
   */
  static #matcher(name, value) {
    const [wantedName, wantedValue] = [toText(name), value === undefined ? undefined : toText(value)];
    return (pair) => pair[0] === wantedName && pair[1] === (wantedValue ?? pair[1]);
  }

  /** @type {(name: unknown, value: unknown) => void} */
  append(name, value) {
    this.#pairs.push([toText(name), toText(value)]);
    this.#onChange();
  }

  /** @type {(name: unknown, value?: unknown) => void} */
  delete(name, value = undefined) {
    const matches = URLSearchParams.#matcher(name, value);
    this.#pairs = this.#pairs.filter((pair) => !matches(pair));
    this.#onChange();
  }

  /** @param {unknown} name */
  get(name) {
    return this.#pairs.find(URLSearchParams.#matcher(name))?.[1] ?? null;
  }

  /** @param {unknown} name */
  getAll(name) {
    return this.#pairs.filter(URLSearchParams.#matcher(name)).map(([, value]) => value);
  }

  /** @type {(name: unknown, value?: unknown) => boolean} */
  has(name, value = undefined) {
    return this.#pairs.some(URLSearchParams.#matcher(name, value));
  }

  /** @type {(name: unknown, value: unknown) => void} */
  set(name, value) {
    const matches = URLSearchParams.#matcher(name);
    const first = this.#pairs.find(matches);
    if (!first) return this.append(name, value);
    first[1] = toText(value);
    this.#pairs = this.#pairs.filter((pair) => pair === first || !matches(pair));
    this.#onChange();
  }

  sort() {
    this.#pairs.sort(([left], [right]) => Number(left > right) - Number(left < right));
    this.#onChange();
  }

  /** @returns {Generator<[string, string]>} */
  *entries() {
    for (let index = 0; index < this.#pairs.length; index++) yield [...this.#pairs[index]];
  }

  keys() {
    return this.entries().map(([name]) => name);
  }

  values() {
    return this.entries().map(([, value]) => value);
  }

  /** @type {(visit: (value: string, name: string, parameters: this) => void, receiver?: unknown) => void} */
  forEach(visit, receiver = undefined) {
    for (const [name, value] of this.entries()) visit.call(receiver, value, name, this);
  }

  toString() {
    return formatQuery(this.#pairs);
  }

  [Symbol.iterator]() {
    return this.entries();
  }

  get [Symbol.toStringTag]() {
    return "URLSearchParams";
  }

  /** @type {(depth: number, options: Options, inspect: (value: unknown) => string) => string} */
  [INSPECT](_depth, _options, inspect) {
    const pairs = this.#pairs.map((pair) => pair.map((text) => inspect(text)).join(" => "));
    const isLong = pairs.join(", ").length > 78;
    return `URLSearchParams {${pairs.length ? `${isLong ? "\n  " : " "}${pairs.join(isLong ? ",\n  " : ", ")} ` : ""}}`;
  }
}

/** @type {(input: unknown, base: unknown) => string[] | undefined} */
const parse = (input, base) => (base === undefined ? parseUrl(`${input}`) : parseUrl(`${input}`, `${base}`));

/** @type {(input: unknown, base?: unknown) => string[]} */
function parseOrThrow(input, base) {
  const parts = parse(input, base);
  if (parts) return parts;
  throw Object.assign(new TypeError("Invalid URL"), { code: "ERR_INVALID_URL", input: `${input}` });
}

export class URL {
  /** @type {string[]} */
  #parts;
  /** @type {URLSearchParams | undefined} */
  #parameters;
  /** The parameters have changed. The query follows when it is read, so that many changes cost no more than one. */
  #isStale = false;

  static {
    PARTS.forEach((part, index) => {
      /** @type {PropertyDescriptor & ThisType<URL>} */
      const accessor = {
        get() {
          return this.#current()[index];
        },
        set(value) {
          this.#change(index, `${value}`);
        },
      };
      const set = part === "origin" ? undefined : accessor.set;
      Object.defineProperty(this.prototype, part, { get: accessor.get, set, enumerable: true, configurable: true });
    });
  }

  /**
   * @param {unknown} input
   * @param {unknown} [base]
   */
  constructor(input, base = undefined) {
    this.#parts = parseOrThrow(input, base);
  }

  /** @type {(input: unknown, base?: unknown) => boolean} */
  static canParse(input, base = undefined) {
    return parse(input, base) !== undefined;
  }

  /** @type {(input: unknown, base?: unknown) => URL | null} */
  static parse(input, base = undefined) {
    return URL.canParse(input, base) ? new URL(input, base) : null;
  }

  get searchParams() {
    if (!this.#parameters) this.#attach((this.#parameters = new URLSearchParams()));
    return this.#parameters;
  }

  /** @param {URLSearchParams} parameters */
  #attach(parameters) {
    attach(parameters, this.#parts[SEARCH], () => (this.#isStale = true));
  }

  #current() {
    if (this.#isStale) this.#parts = changeUrl(this.#parts[HREF], "search", `${this.#parameters}`) ?? this.#parts;
    this.#isStale = false;
    return this.#parts;
  }

  /** @type {(index: number, value: string) => void} */
  #change(index, value) {
    const parts = this.#current();
    this.#parts = index === HREF ? parseOrThrow(value) : (changeUrl(parts[HREF], PARTS[index], value) ?? parts);
    if (this.#parameters && (index === HREF || index === SEARCH)) this.#attach(this.#parameters);
  }

  toString() {
    return this.#current()[HREF];
  }

  toJSON() {
    return this.toString();
  }

  get [Symbol.toStringTag]() {
    return "URL";
  }

  /** @type {(depth: number, options: Options, inspect: (value: unknown) => string) => string} */
  [INSPECT](_depth, _options, inspect) {
    const { hash, ...parts } = Object.fromEntries(this.#current().map((value, index) => [PARTS[index], value]));
    return `URL ${inspect({ ...parts, searchParams: this.searchParams, hash })}`;
  }
}
