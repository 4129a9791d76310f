// The way to a host: a channel with its credentials, and the private host behind it if there is one.

import { readFileSync } from "node:fs";
import type { Socket } from "node:net";
import { setTimeout as sleep } from "node:timers/promises";

import { create, fromBinary, toBinary } from "@bufbuild/protobuf";
import type { DescMessage, DescMethod, MessageInitShape, MessageShape } from "@bufbuild/protobuf";
import * as grpc from "@grpc/grpc-js";

import { CellhostError, hostError, type HostError } from "./errors.js";
import { ErrorInfoSchema, StatusSchema } from "./generated/status_pb.js";
import { PrivateHost } from "./host.js";
import type { HostOptions, Tls } from "./options.js";

export type Method<I extends DescMessage, O extends DescMessage> = DescMethod & { input: I; output: O };

const TLS_NEEDS_HTTPS = "tls needs a server whose URL starts with https://";

const CHANNEL_OPTIONS = {
  "grpc.max_receive_message_length": -1,
  "grpc.keepalive_time_ms": 30_000,
  "grpc.initial_reconnect_backoff_ms": 100,
  "grpc.max_reconnect_backoff_ms": 2_000,
  "grpc.use_local_subchannel_pool": 1,
  // Neither is of use here, and both cost time for every message.
  "grpc.enable_channelz": 0,
  "grpc.enable_retries": 0,
};

/** Connects on first use, and again after a private host has died. */
export class Connection {
  readonly mcpServers: string[];
  readonly #options: HostOptions;
  readonly #metadata = new grpc.Metadata();
  readonly #sockets = new Set<Socket>();
  readonly #keepAlive = setInterval(() => {}, 2 ** 30).unref();
  #holds = 0;
  #link?: { client: grpc.Client; host?: PrivateHost };
  #isClosed = false;

  constructor(options: HostOptions) {
    this.#options = options;
    this.mcpServers = serverNames(options);
    if (options.tls && !options.server) throw new TypeError(TLS_NEEDS_HTTPS);
    for (const [name, value] of Object.entries(options.headers ?? {})) this.#metadata.set(name, value);
    if (options.token) this.#metadata.set("authorization", `Bearer ${options.token.trim()}`);
  }

  /** Keeps the program running during the work. An open session alone does not, so a program need not close it. */
  async during<T>(work: () => Promise<T>): Promise<T> {
    if (this.#holds++ === 0) this.#keepAlive.ref();
    try {
      return await work();
    } finally {
      if (--this.#holds === 0) for (const handle of [this.#keepAlive, ...this.#sockets]) handle.unref();
    }
  }

  call<I extends DescMessage, O extends DescMessage>(
    method: Method<I, O>,
    request: MessageInitShape<I>,
  ): Promise<MessageShape<O>> {
    return this.during(async () => {
      const client = await this.#client();
      return new Promise((resolve, reject) => {
        client.makeUnaryRequest(
          path(method),
          encoder(method),
          decoder(method),
          request,
          this.#metadata,
          (error, reply) => (reply ? resolve(reply) : reject(typed(error))),
        );
      });
    });
  }

  async follow<I extends DescMessage, O extends DescMessage>(method: Method<I, O>, request: MessageInitShape<I>) {
    const client = await this.#client();
    return client.makeServerStreamRequest(path(method), encoder(method), decoder(method), request, this.#metadata);
  }

  /** The caller writes encoded messages, because it has to know their sizes. */
  async converse<I extends DescMessage, O extends DescMessage>(method: Method<I, O>) {
    const client = await this.#client();
    return client.makeBidiStreamRequest(path(method), (bytes: Buffer) => bytes, decoder(method), this.#metadata);
  }

  async #client(): Promise<grpc.Client> {
    if (this.#isClosed) throw new CellhostError("this client has been closed");
    if (!this.#link || this.#link.host?.isRunning === false) {
      this.#link?.client.close();
      const { server, tls } = this.#options;
      const host = server ? undefined : new PrivateHost(this.#options);
      const [target, credentials] = route(host?.url ?? server ?? "", tls);
      this.#link = { host, client: new grpc.Client(target, watched(credentials, this.#sockets), CHANNEL_OPTIONS) };
    }
    const { client, host } = this.#link;
    await host?.ready;
    return client;
  }

  /** Call it when the connection has broken, so that the next request does not find a host that is still dying. */
  async awaitRestart(): Promise<void> {
    if (this.#link?.host) await Promise.race([this.#link.host.ended, sleep(1000, undefined, { ref: false })]);
  }

  async close(): Promise<void> {
    this.#isClosed = true;
    this.#link?.client.close();
    // Closing a client lets its calls go on.
    for (const socket of this.#sockets) socket.destroy();
    await this.#link?.host?.stop();
    clearInterval(this.#keepAlive);
  }
}

const path = (method: DescMethod) => `/${method.parent.typeName}/${method.name}`;

export function encoder<I extends DescMessage>({ input }: { input: I }) {
  return (request: MessageInitShape<I>) => {
    const bytes = toBinary(input, create(input, request));
    return Buffer.from(bytes.buffer, bytes.byteOffset, bytes.length);
  };
}

function decoder<O extends DescMessage>({ output }: { output: O }) {
  return (bytes: Buffer) => fromBinary(output, bytes);
}

function route(url: string, tls?: Tls): [string, grpc.ChannelCredentials] {
  const [, scheme = "http", address = ""] = /^(?:([\w+]+):\/\/)?(.*?)\/?$/.exec(url) ?? [];
  if (scheme === "https" || scheme === "grpcs") {
    const [ca, key, cert] = [tls?.ca, tls?.key, tls?.cert].map((file) => (file ? readFileSync(file) : null));
    return [address, grpc.credentials.createSsl(ca, key, cert)];
  }
  if (tls) throw new TypeError(TLS_NEEDS_HTTPS);
  if (scheme === "grpc+unix" || scheme === "unix") return [`unix:${address}`, grpc.credentials.createInsecure()];
  if (scheme === "http" || scheme === "grpc") return [address, grpc.credentials.createInsecure()];
  throw new TypeError(`server must start with http://, https://, grpc:// or grpc+unix://, and is "${url}"`);
}

/** Credentials that collect the channel's sockets. They are the one place where grpc-js shows a socket. */
function watched(credentials: grpc.ChannelCredentials, sockets: Set<Socket>): grpc.ChannelCredentials {
  const wrapper = Object.create(credentials) as grpc.ChannelCredentials;
  wrapper._createSecureConnector = (...args) => {
    const connector = credentials._createSecureConnector(...args);
    const connect = connector.connect.bind(connector);
    connector.connect = async (plain) => {
      const connected = await connect(plain);
      sockets.add(connected.socket.once("close", () => sockets.delete(connected.socket)));
      return connected;
    };
    return connector;
  };
  return wrapper;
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

/** The package's error for one of grpc-js's. */
export function typed(error: unknown): HostError {
  const { code, details, message, metadata } = error as grpc.ServiceError;
  let info = create(ErrorInfoSchema);
  try {
    const status = fromBinary(StatusSchema, metadata.get("grpc-status-details-bin")[0] as Buffer);
    const detail = status.details.find(({ typeUrl }) => typeUrl.endsWith("/google.rpc.ErrorInfo"));
    if (detail) info = fromBinary(ErrorInfoSchema, detail.value);
  } catch {
    // There are no details. The code and the message still say what happened.
  }
  return refusal({ ...info, code, message: details || message });
}

export function refusal(refused: { code: number; message: string; reason: string; metadata: Record<string, string> }) {
  return hostError(refused.message, grpc.status[refused.code] ?? "UNKNOWN", refused.reason, refused.metadata);
}
