/** A map that drops its oldest entries to stay within a total weight. */
export class Recent<Value> {
  readonly #entries = new Map<string, Value>();
  #weight = 0;

  constructor(
    private readonly limit: number,
    private readonly weigh: (value: Value) => number = () => 1,
  ) {}

  get(key: string): Value | undefined {
    return this.#entries.get(key);
  }

  set(key: string, value: Value): void {
    this.delete(key);
    this.#entries.set(key, value);
    this.#weight += this.weigh(value);
    for (const oldest of this.#entries.keys()) {
      if (this.#weight <= this.limit) break;
      this.delete(oldest);
    }
  }

  take(key: string): Value | undefined {
    const value = this.#entries.get(key);
    if (value !== undefined) this.#weight -= this.weigh(value);
    this.#entries.delete(key);
    return value;
  }

  delete(key: string): boolean {
    return this.take(key) !== undefined;
  }

  /** Oldest first. */
  values(): Value[] {
    return [...this.#entries.values()];
  }
}
