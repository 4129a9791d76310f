// The way to a host: a link with its credentials, and the private host behind it if there is one.

import { readFileSync } from "node:fs";
import * as net from "node:net";
import { setTimeout as sleep } from "node:timers/promises";
import * as tls from "node:tls";

import type { DescMessage, DescMethodUnary, DescService, MessageInitShape, MessageShape } from "@bufbuild/protobuf";
import { createClient, type Client, type Interceptor, type Transport } from "@connectrpc/connect";
import { createGrpcTransport, Http2SessionManager } from "@connectrpc/connect-node";

import { CellhostError, typed } from "./errors.js";
import { PrivateHost } from "./host.js";
import type { HostOptions } from "./options.js";

const TLS_NEEDS_HTTPS = "tls needs a server whose URL starts with https://";
/** The default of 64 KiB would make a large message wait for many round trips. */
const WINDOW_BYTES = 4 << 20;

/** A client that the program has dropped must not keep its host. */
const dropped = new FinalizationRegistry<Link>((link) => void link.close());

/** Connects on first use, and again after a private host has died. */
export class Connection {
  readonly mcpServers: string[];
  #link?: Link;
  #isClosed = false;

  constructor(private readonly options: HostOptions) {
    this.mcpServers = serverNames(options);
    if (options.tls && !/^(https|grpcs):/.test(options.server ?? "")) throw new TypeError(TLS_NEEDS_HTTPS);
  }

  /** Keeps the program running during the work. An open stream alone does not, so a program need not close it. */
  async during<T>(work: () => Promise<T>): Promise<T> {
    // The timer also keeps this object from being collected.
    const keepAlive = setInterval(() => this, 2 ** 30);
    try {
      return await work();
    } finally {
      clearInterval(keepAlive);
    }
  }

  call<I extends DescMessage, O extends DescMessage>(
    method: DescMethodUnary<I, O>,
    request: MessageInitShape<I>,
  ): Promise<MessageShape<O>> {
    return this.during(async () => {
      const reply = (await this.#transport()).unary(method, undefined, undefined, undefined, request);
      return (await reply.catch((error: unknown) => Promise.reject(typed(error)))).message;
    });
  }

  async client<Service extends DescService>(service: Service): Promise<Client<Service>> {
    return createClient(service, await this.#transport());
  }

  #transport(): Promise<Transport> {
    if (this.#isClosed) throw new CellhostError("this client has been closed");
    if (!this.#link || this.#link.host?.isRunning === false) {
      dropped.unregister(this);
      dropped.register(this, (this.#link = new Link(this.options)), this);
    }
    return this.#link.transport;
  }

  /** Call it when the connection has broken, so that the next request does not find a host that is still dying. */
  async awaitRestart(): Promise<void> {
    if (this.#link?.host) await Promise.race([this.#link.host.ended, sleep(1000, undefined, { ref: false })]);
  }

  async close(): Promise<void> {
    this.#isClosed = true;
    await this.#link?.close();
  }
}

class Link {
  readonly host?: PrivateHost;
  readonly transport: Promise<Transport>;
  #sessions?: Http2SessionManager;

  constructor({ server, tls, token, headers, ...rest }: HostOptions) {
    this.host = server ? undefined : new PrivateHost(rest);
    const url = this.host?.url ?? Promise.resolve(server ?? "");
    this.transport = url.then((known) => this.#open(known, { tls, token, headers }));
  }

  #open(url: string, options: HostOptions): Transport {
    const [baseUrl, dial] = route(url, options.tls);
    const headers = new Headers(options.headers);
    if (options.token) headers.set("authorization", `Bearer ${options.token.trim()}`);
    const withHeaders: Interceptor = (next) => (request) => {
      headers.forEach((value, name) => request.header.set(name, value));
      return next(request);
    };
    // Only `during` keeps the program running, so the socket ignores the requests to do that.
    const createConnection = () => Object.assign(dial().setNoDelay().unref(), { ref: () => {} });
    const settings = { initialWindowSize: WINDOW_BYTES };
    this.#sessions = new Http2SessionManager(baseUrl, { pingIntervalMs: 30_000 }, { createConnection, settings });
    return createGrpcTransport({
      baseUrl,
      sessionManager: this.#sessions,
      acceptCompression: [],
      interceptors: [withHeaders],
    });
  }

  async close(): Promise<void> {
    this.#sessions?.abort();
    await this.host?.stop();
  }
}

/** The base of each request's URL, and how to get a socket for it. */
function route(url: string, files: HostOptions["tls"]): [string, () => net.Socket] {
  const [, scheme = "http", address = ""] = /^(?:([\w+]+):\/\/)?(.*?)\/?$/.exec(url) ?? [];
  if (scheme === "grpc+unix" || scheme === "unix") return ["http://localhost", () => net.connect(address)];
  const parsed = new URL(`any://${address}`);
  const [host, port] = [parsed.hostname.replace(/^\[|]$/g, ""), Number(parsed.port || 443)];
  if (scheme === "http" || scheme === "grpc") return [`http://${address}`, () => net.connect(port, host)];
  if (scheme !== "https" && scheme !== "grpcs") {
    throw new TypeError(`server must start with http://, https://, grpc:// or grpc+unix://, and is "${url}"`);
  }
  const [ca, key, cert] = [files?.ca, files?.key, files?.cert].map((file) => file && readFileSync(file));
  const servername = net.isIP(host) ? undefined : host;
  return [`https://${address}`, () => tls.connect({ host, port, servername, ca, key, cert, ALPNProtocols: ["h2"] })];
}

function serverNames({ server, mcpServers = [], rules, ledger, hostArgs }: HostOptions): string[] {
  const areNames = Array.isArray(mcpServers);
  if (server && (!areNames || rules?.length || ledger || hostArgs?.length)) {
    throw new TypeError(
      "rules, ledger, hostArgs and definitions of MCP servers set up a private host; " +
        "with server, set them on that host and pass mcpServers as a list of names",
    );
  }
  if (!server && areNames && mcpServers.length && !hostArgs) {
    throw new TypeError("a private host needs the definitions of mcpServers, as an object or the path of a JSON file");
  }
  return areNames ? mcpServers : typeof mcpServers === "string" ? ["*"] : Object.keys(mcpServers);
}
