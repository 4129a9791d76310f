/** Prints a string as it is, and anything else as JSON. */
declare function text(value: unknown): void;
/** Shows a data: URL or an MCP image block. */
declare function image(source: string | object): void;
/** Prints or shows the blocks in an MCP result's `content`. */
declare function content(blocks: object | object[]): void;
declare function store(key: string, value: unknown): void;
declare function load(key: string): any;
declare function exit(): never;
